from toy_stage import LINE
from yue2_base import commands
from yue2_base.training.stages import add_train_command

app = commands.application("A toy.")
add_train_command(app, "Train.", [LINE])
commands.run(app, "0")
