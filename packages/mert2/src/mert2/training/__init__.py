"""MERT2's training stages, in the order of the paper's curriculum. Importing this loads no torch."""

from yue2_base.training.stages import Stage

TEACHERS = ("OpenMuQ/MuQ-large-msd-iter:7", "Qwen/Qwen2-Audio-7B-Instruct:32")

_PLAIN = "mert2.training.prepare:prepare"
STAGES = {
    stage.name: stage
    for stage in (
        Stage("targets", "Learn codes that explain all the teachers.", "mert2.training.targets:TargetSynthesis"),
        Stage("pretrain", "Predict those codes where the audio is masked.", "mert2.training.masked:Pretraining"),
        Stage("full-song", "Go on with whole songs: the encoder.", "mert2.training.masked:FullSongAdaptation"),
        Stage("causal", "Go on with causal attention.", "mert2.training.masked:CausalAdaptation"),
        Stage("finetune", "Predict lyrics, mel and chroma.", "mert2.training.supervised:FineTuning", _PLAIN),
        Stage("quantizer", "Do so through codes: the tokenizer.", "mert2.training.quantizer:Quantization", _PLAIN),
        Stage(
            "head",
            "Train the approximate code head on a generator's own songs.",
            "mert2.training.head:HeadTraining",
            "mert2.training.head_songs:prepare_for_training",
        ),
    )
}
