"""The inference engine of every autoregressive decoder.

`engine` runs tasks, in the order that `scheduler` chooses. A model runner executes their prefills and decode steps
on a KV cache: `graph_runner` on CUDA, and `eager_runner` elsewhere. `sequence` and `decoder` hold what they exchange.
"""
