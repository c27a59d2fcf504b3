import torch

from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.states import StateCache, StateSpec
from draftwire_engine.delta_net.layer import DeltaNetInputs
from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

QWEN_3_5_9B = StateSpec((0,), 16, 32, 128, 128, 4, torch.bfloat16)
QWEN_3_5_27B = StateSpec((0,), 16, 48, 128, 128, 4, torch.float16)
STATES = 1200
ROWS = 5


def launch(case):
    if not case.is_first_shape:
        return
    for spec in (QWEN_3_5_9B, QWEN_3_5_27B):
        cache = StateCache(
            spec, STATES, 4 * STATES, lambda size, dtype: case.empty(*size, dtype=dtype)
        )
        batch = Batch.of([synthetic_segment(ROWS, 100, context=1000, as_guesses=True)])
        by_head = case.empty(ROWS, spec.num_value_heads, dtype=torch.float32)
        inputs = DeltaNetInputs(
            qkv=case.empty(ROWS, spec.channels, dtype=spec.dtype),
            conv_weight=case.empty(spec.conv_width, spec.channels, dtype=spec.dtype),
            log_decays=by_head,
            rates=by_head,
        )
        TritonRecurrence.for_batch(cache, batch)(0, inputs)
