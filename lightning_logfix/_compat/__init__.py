"""Every private name of Lightning, torch and torchmetrics, and every version difference."""
