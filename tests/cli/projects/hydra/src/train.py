"""A project of the shape of lightning-hydra-template. Its losses give a short last batch too much weight."""

import json
from pathlib import Path

import hydra
import lightning as L
from hydra.utils import instantiate
from sklearn.metrics import accuracy_score, log_loss


@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(cfg):
    L.seed_everything(cfg.seed)
    data, model, logger = instantiate(cfg.data), instantiate(cfg.model), instantiate(cfg.logger)
    callbacks = [instantiate(callback) for callback in cfg.callbacks.values()]
    trainer = instantiate(cfg.trainer, callbacks=callbacks, logger=[logger])
    logger.log_hyperparams({"seed": cfg.seed})
    logger.save()
    trainer.fit(model=model, datamodule=data)
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    logged |= trainer.test(model=model, datamodule=data)[0]

    right = {}
    for stage, (images, labels) in {"val": data.val[:], "test": data.test[:]}.items():
        logits = model.eval().net(images).detach()
        right[f"{stage}/loss"] = log_loss(labels, logits.double().softmax(1))
        right[f"{stage}/acc"] = accuracy_score(labels, logits.argmax(1))
    Path("results.json").write_text(json.dumps({"logged": logged, "right": right}))


if __name__ == "__main__":
    main()
