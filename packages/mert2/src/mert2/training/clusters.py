"""A quantizer solved for, as a start. It is not in the paper.

From a random projection, gradients that pass straight through the codes take long to find which differences matter.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mert2.tokenizer import Quantizer

ROUNDS = 20


@torch.no_grad()
def fit_clusters(quantizer: Quantizer, states: Tensor, readout: Tensor) -> None:
    """Cluster (frames, hidden) states by what the (outputs, hidden) `readout` sees in them. All ranks agree."""
    (size, dim), mean = quantizer.codebook.shape, states.mean(0)
    seen = (states - mean) @ readout.T
    principal = torch.linalg.eigh(seen.T @ seen).eigenvectors[:, -dim:]
    quantizer.project.weight.copy_(principal.T @ readout)
    quantizer.project.bias.copy_(-quantizer.project.weight @ mean)
    features = F.normalize(seen @ principal)
    entries = features[torch.randint(len(features), (size,), generator=torch.Generator().manual_seed(0))]
    for _ in range(ROUNDS):  # Spherical k-means. An entry that no frame chooses stays where it is.
        codes = (features @ entries.T).argmax(1)
        entries = F.normalize(entries.index_add(0, codes, features))
    quantizer.codebook.copy_(entries)
    solution = torch.linalg.lstsq(F.pad(entries[codes], (0, 1), value=1), states, driver="gelsd").solution
    quantizer.restore.weight.copy_(solution[:-1].T)
    quantizer.restore.bias.copy_(solution[-1])
