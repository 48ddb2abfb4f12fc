"""Publishing results on the Hugging Face Hub."""

from ckptflow.hub.names import check_repo_name

__all__ = ["check_repo_name"]
