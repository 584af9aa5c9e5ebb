"""Training data: read, recognised, templated, tokenized and packed on the laptop; read back by workers."""

from orchestrator.data.preparation import Prepared, check_fit, last_prepared, prepare, upload
from orchestrator.models.config import model_config

__all__ = ["Prepared", "check_fit", "last_prepared", "model_config", "prepare", "upload"]
