seed_everything: 0
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: { monitor: val_rmse, save_top_k: -1, dirpath: checkpoints }
model:
  lr: 0.05
