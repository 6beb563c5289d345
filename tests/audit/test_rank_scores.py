"""Scores that each rank computes for itself, and `sync_dist` averages."""

import pytest
import torch
from edited_programs import mended, program, run
from sklearn.metrics import f1_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

# Each rank ranks its own samples perfectly, and the last has one more.
SCORES = [[0.1, 0.2], [0.4, 0.55], [0.7, 0.8, 0.9]]
LABELS = [[0, 1], [0, 1], [0, 1, 1]]
INIT = "self.scores, self.labels = [], []\nself.auroc = BinaryAUROC()"
STEP = "self.scores.append(batch[0])\nself.labels.append(batch[1])\n"
CAT = "scores, labels = torch.cat(self.scores), torch.cat(self.labels)\n"
WRONG = """
self.log('ranking', binary_auroc(scores, labels), sync_dist=True)
value = binary_f1_score(scores, target=labels).item()
self.log('counts', value, sync_dist=True)
"""
KEPT = "self.log('v', binary_auroc(self.scores, self.labels), sync_dist=True)"
GUESSED = """
self.log('rmse', (scores - labels).norm() / len(scores) ** 0.5, sync_dist=True)
self.log('mean_f1', (2 * scores * labels / (scores + labels)).mean(), sync_dist=True)
self.log('seconds', float(self.global_rank), sync_dist=True)
"""
GATHERED = """
scores, labels = self.all_gather(scores[:2]).flatten(), self.all_gather(labels[:2]).flatten()
self.log('all', binary_auroc(scores, labels), sync_dist=True)
self.log('perfect', binary_auroc(labels.float(), labels), sync_dist=True)
self.log('object', self.auroc, sync_dist=True)
self.log('computed', self.auroc.compute(), sync_dist=True)
"""


def _programs(lab):
    lab.folder /= str(lab.rank)
    lab.folder.mkdir()
    loader = DataLoader(TensorDataset(torch.tensor(SCORES[lab.rank]), torch.tensor(LABELS[lab.rank])), 3)
    results = []
    for mode in ("fix", "audit"):
        _, findings = run(lab, source := program(INIT, STEP, CAT + WRONG), loader, mode)
        after = run(lab, mended(source, findings), loader, mode)
        _, guessed = run(lab, program(INIT, STEP, CAT + GUESSED), loader, mode)
        _, gathered = run(lab, program(INIT, STEP + "self.auroc.update(*batch)", CAT + GATHERED), loader, mode)
        kept = program(INIT, "self.scores, self.labels = batch", KEPT)
        assert [finding.rule for finding in run(lab, kept, loader, mode)[1]] == ["rank-averaged-score"]
        told = {f.key: (f.rule, f.logged, f.correct, "likely" in f.message) for f in findings}
        results.append((told, after, [(f.key, "likely" in f.message) for f in guessed], gathered))
    return results


def test_three_ranks(on_ranks):
    scores, labels = (torch.tensor([x for share in shares for x in share]) for shares in (SCORES, LABELS))
    right = {"ranking": roc_auc_score(labels, scores), "counts": f1_score(labels, scores > 0.5)}
    for told, after, guessed, gathered in on_ranks(_programs, ranks=3)[0]:
        assert told == {
            "ranking": ("rank-averaged-score", 1, None, True),
            "counts": ("rank-averaged-score", pytest.approx((0 + 1 + 0.8) / 3), None, False),
        }
        assert after == (pytest.approx(right), [])
        assert (guessed, gathered) == ([("rmse", True)], [])
