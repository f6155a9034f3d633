"""Each argument is a model and how to load it. Rank 0 saves what the ranks make of it together."""

import json
import sys

import numpy as np
from tiny_models import TOKENS

from lazygraph import distributed, llm

for argument in sys.argv[1:]:
    options = json.loads(argument)
    target = options.pop("target")
    model = llm.load(**options, max_context=64, exact=True, tensor_parallel=True)
    logits = model.logits(TOKENS, chunk_size=16)
    held = distributed.all_gather([sum(x.size for x in model.decoder.state_dict().values())])
    if distributed.rank() == 0:
        np.savez(target, logits=logits, held=held.numpy())
