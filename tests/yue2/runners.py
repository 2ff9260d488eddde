"""Running parts of a YuE2 model through the engine's KV cache."""

import torch

from tests.engine.support import prefill
from yue2.inference.token_decoder import TokenDecoder, get_cache_layout
from yue2_base.inference.engine import create_model_runner
from yue2_base.inference.sequence import SequenceGroup


def create_runner(model):
    return create_model_runner(TokenDecoder(model), get_cache_layout(model.config, model.dtype, model.device))


def compute_cached_velocity(model, token_ids, latents, time):
    """The velocity of (frames, latent_dim) latents after a prefill of `token_ids`."""
    runner = create_runner(model)
    with runner.cache.open_sequence() as sequence:
        prefill(runner, sequence, token_ids)
        runner.cache.reserve(sequence, len(latents) + 2, is_temporary=True)
        return runner.run_forward(
            "flow", lambda context: model.compute_velocity(latents, time, len(token_ids), context), sequence
        )


def get_sampler_inputs(decoder, phase, params, output_ids=()):
    """A group without sequences, the token ids of its head, and the columns that its phase forbids."""
    token_ids = decoder.get_output_head(frozenset([phase])).token_ids
    is_forbidden = torch.from_numpy(decoder.grammar.transitions[phase])[token_ids] < 0
    return SequenceGroup([], [], params, phase, list(output_ids)), token_ids, is_forbidden.nonzero()[:, 0]
