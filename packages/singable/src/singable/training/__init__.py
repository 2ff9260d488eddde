"""The paper's two stages of training. Nothing heavy is imported until one is run."""

from yue2_base.training.stages import Stage

STAGES = {
    stage.name: stage
    for stage in (
        Stage("lengths", "Teach BART verse and the lengths of its lines.", "singable.training.tasks:LengthsTask"),
        Stage("melodies", "Then teach it to follow a melody.", "singable.training.tasks:MelodiesTask"),
    )
}
