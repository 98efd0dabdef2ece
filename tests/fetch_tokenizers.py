"""Downloads the real tokenizers, without which some tests skip. The tests run offline."""

from huggingface_hub import snapshot_download

from tests.tokenizers_made import REAL

if __name__ == "__main__":
    for name in REAL:
        files = ["*.json", "*.txt", "*.model", "*.jinja"]
        snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
