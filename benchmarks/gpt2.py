"""GPT-2's tokenizer files, fetched once so that no trial touches the network."""

import shutil
from pathlib import Path

EOS = "<|endoftext|>"
EOS_ID = 50256
FILES = ("config.json", "merges.txt", "tokenizer.json", "tokenizer_config.json", "vocab.json")


def download(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in FILES:
        shutil.copyfile(hf_hub_download("openai-community/gpt2", name), folder / name)
    return folder
