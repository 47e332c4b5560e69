"""Models from the Hugging Face Hub, trained whole or through a LoRA adapter."""

from trainport_worker.models.huggingface.classifier import HubClassifier
from trainport_worker.models.huggingface.language import LanguageModel

__all__ = ["HubClassifier", "LanguageModel"]
