"""Training the generator (§2.4 and appendix C of the paper)."""

from yue2_base.training.stages import Stage

STAGES = {
    stage.name: stage
    for stage in (
        Stage("pretrain", "From nothing: the token expert alone.", "yue2.training.phases:Pretraining"),
        Stage("joint", "Both experts, on the four tasks.", "yue2.training.phases:JointTraining"),
        Stage("anneal", "Go on from a joint run while the learning rate falls.", "yue2.training.phases:JointTraining"),
        Stage("lora", "Adapt a trained model to your own songs.", "yue2.training.phases:FineTuning"),
    )
}
