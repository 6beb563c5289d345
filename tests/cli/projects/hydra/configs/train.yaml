seed: 0
hydra:
  run:
    dir: logs/${now:%Y-%m-%d_%H-%M-%S-%f}
data:
  _target_: src.data.Digits
  batch_size: 32
model:
  _target_: src.model.Classifier
callbacks:
  checkpoint:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    dirpath: ${hydra:runtime.output_dir}/checkpoints
    monitor: val/acc
    mode: max
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: val/acc
    mode: max
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
trainer:
  _target_: lightning.pytorch.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  max_epochs: 2
  accelerator: cpu
  devices: 1
