"""The smallest package that trains: a line through points, with dropout and with unequal numbers of them."""

from yue2_base.training.stages import Stage

LINE = Stage("line", "Fit a line.", "toy_stage.task:Line")
