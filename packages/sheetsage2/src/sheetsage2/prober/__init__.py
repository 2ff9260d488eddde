"""SheetSage2-Prober (§3.2 and B.3 of the paper), which labels recordings for the transcriber to learn from."""
