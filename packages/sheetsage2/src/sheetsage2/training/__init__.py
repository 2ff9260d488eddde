"""Training SheetSage2 (§3.2 and appendix B.3 of the paper). Nothing heavy is imported until a stage is run."""

from yue2_base.training.stages import Stage

PREPARE = "sheetsage2.training.prepare:prepare"
STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "prober",
            "Train the Prober, which labels recordings, on partly annotated ones.",
            "sheetsage2.training.prober:ProberTask",
            PREPARE,
        ),
        Stage(
            "transcriber",
            "Train the autoregressive transcriber on MERT2, or fine-tune one.",
            "sheetsage2.training.transcriber:TranscriberTask",
            PREPARE,
        ),
    )
}
