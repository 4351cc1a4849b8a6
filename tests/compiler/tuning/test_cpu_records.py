"""A CPU's records of the first release name tiles of a loop that it no longer runs."""

import hashlib
import json

import numpy as np

from tests.helpers.oracle import Case
from trivet.compiler.cache import Cache
from trivet.compiler.tuning import records
from trivet.targets.cpu import cpu_target


def test_a_first_release_record_picks_the_nearest_tile(tmp_path):
    """Its name has the size of the weight before that was padded to whole panels."""
    target = cpu_target("x86-64-v3")
    (task,) = Case("y = MatMul(a, w)", dict(a=(960, 64)), dict(w=(64, 250))).tasks(target)
    signature = "contract 1x960x250x64 input:float32[61440] weight:float32[16000] output:float32[240000] 4 0 1"
    path = tmp_path / "tuning" / target.isa / f"{hashlib.sha256(signature.encode()).hexdigest()[:32]}.v1.json"
    path.parent.mkdir(parents=True)
    for rows, columns in (24, 32), (240, 64):
        schedule = dict(rows=rows, columns=columns, depth=64, subgroups_m=1, subgroups_n=1, stages=1, split=1)
        path.write_text(json.dumps({"format": "trivet-tuning", "version": 1, "schedule": schedule}))
        chosen = records.recall(Cache(tmp_path), target, task.problem, task.problem.schedules(target))
        np.testing.assert_allclose([chosen.block_m, chosen.block_n], [rows, columns], rtol=0.34)
