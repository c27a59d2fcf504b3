import torch

from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.states import StateCache, StateSpec
from draftwire_engine.delta_net.layer import DeltaNetInputs
from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

QWEN_3_5_9B = StateSpec((0,), 16, 32, 128, 128, 4, torch.bfloat16)
QWEN_3_5_27B = StateSpec((0,), 16, 48, 128, 128, 4, torch.float16)
STATES = 1200


def launch(case):
    if not case.is_first_shape:
        return
    # A short trunk goes token by token, and a long one in chunks.
    for spec, rows in ((QWEN_3_5_9B, 5), (QWEN_3_5_27B, 64)):
        cache = StateCache(
            spec, STATES, 4 * STATES, lambda size, dtype: case.empty(*size, dtype=dtype)
        )
        batch = Batch.of([synthetic_segment(rows, 100, context=1000)])
        by_head = case.empty(rows, spec.num_value_heads, dtype=torch.float32)
        inputs = DeltaNetInputs(
            qkv=case.empty(rows, spec.channels, dtype=spec.dtype),
            conv_weight=case.empty(spec.conv_width, spec.channels, dtype=spec.dtype),
            log_decays=by_head,
            rates=by_head,
        )
        TritonRecurrence.for_batch(cache, batch)(0, inputs)
