"""Scores that each rank computes for itself, and `sync_dist` averages."""

import pytest
import torch
from edited_programs import hints, program, run
from sklearn.metrics import f1_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

# Each rank ranks its own samples perfectly, and the last has one more.
SCORES = [[0.1, 0.2], [0.4, 0.55], [0.7, 0.8, 0.9]]
LABELS = [[0, 1], [0, 1], [0, 1, 1]]
INIT = "self.scores, self.labels = [], []\nself.auroc = BinaryAUROC()"
STEP = "self.scores.append(batch[0])\nself.labels.append(batch[1])\n"
CAT = "scores, labels = torch.cat(self.scores), torch.cat(self.labels)\n"
WRONG = """
self.log('auroc', binary_auroc(scores, labels), sync_dist=True)
value = binary_f1_score(scores, target=labels).item()
self.log('f1', value, sync_dist=True)
"""
RIGHT = """
from lightning_logfix import over_epoch
self.log_dict({'auroc': over_epoch(binary_auroc, *batch), 'f1': over_epoch(binary_f1_score, *batch)})
"""
GUESSED = """
self.log('rmse', (scores - labels).norm() / len(scores) ** 0.5, sync_dist=True)
self.log('seconds', float(self.global_rank), sync_dist=True)
"""
GATHERED = """
scores, labels = self.all_gather(scores[:2]).flatten(), self.all_gather(labels[:2]).flatten()
self.log('all_auroc', binary_auroc(scores, labels), sync_dist=True)
self.log('perfect', binary_auroc(labels.float(), labels), sync_dist=True)
self.log('object_auroc', self.auroc, sync_dist=True)
self.log('computed_auroc', self.auroc.compute(), sync_dist=True)
"""


def _programs(lab):
    lab.folder /= str(lab.rank)
    lab.folder.mkdir()
    loader = DataLoader(TensorDataset(torch.tensor(SCORES[lab.rank]), torch.tensor(LABELS[lab.rank])), 3)
    results = []
    for mode in ("fix", "audit"):
        found = [sorted(hints(run(lab, program(INIT, STEP, CAT + end), loader, mode)[1])) for end in (WRONG, GUESSED)]
        _, gathered = run(lab, program(INIT, STEP + "self.auroc.update(*batch)", CAT + GATHERED), loader, mode)
        results.append((found, gathered, run(lab, program(step=RIGHT), loader, mode)))
    return results


def test_three_ranks(on_ranks):
    scores, labels = (torch.tensor([x for share in shares for x in share]) for shares in (SCORES, LABELS))
    right = {"auroc": roc_auc_score(labels, scores), "f1": f1_score(labels, scores > 0.5)}
    hinted = [[("rank-averaged-score", key) for key in keys] for keys in (["auroc", "f1"], ["rmse"])]
    assert on_ranks(_programs, ranks=3)[0] == [(hinted, [], (pytest.approx(right), []))] * 2
