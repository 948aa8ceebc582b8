"""Puts a tokenizer's files beside the shards, so that a store can be decoded wherever it goes."""

import numpy as np
import xxhash

from tokenloom.cache.cache import Cache
from tokenloom.errors import printable
from tokenloom.storage.disk import make_folder, write_synced
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.manifest import TokenizerInfo
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import Definition, load


def keep_tokenizer(definition: Definition, cache: Cache) -> TokenizerInfo:
    """Publishes the tokenizer's folder unless the cache has it, and returns its description."""
    target = cache.tokenizer(definition.fingerprint)
    if not target.is_published():
        tokenizer = load(definition)
        with cache.scratch(definition.fingerprint) as folder:
            make_folder(folder / "files")
            for name, data in definition.files.items():
                write_synced(folder / "files" / name, data)
            info = TokenizerInfo(
                name=printable(definition.name),
                family=definition.family,
                fingerprint=definition.fingerprint,
                files={name: xxhash.xxh3_128_hexdigest(data) for name, data in definition.files.items()},
                token_bytes=npy.write(folder / "token_bytes.npy", tokenizer.token_weights().astype(np.int32)),
                vocab_size=tokenizer.vocab_size,
                bos_id=tokenizer.bos_id,
                eos_id=tokenizer.eos_id,
            )
            write_synced(folder / "info.json", seal(info)[0])
            target.publish(folder)
    return unseal(target / "info.json", TokenizerInfo)[0]


def keep_no_tokenizer(cache: Cache) -> TokenizerInfo:
    """Publishes a tokenizer's folder without files or ids, so that every store has the same parts."""
    with cache.scratch(NO_TOKENIZER.fingerprint) as folder:
        info = TokenizerInfo(
            name=NO_TOKENIZER.name,
            family=NO_TOKENIZER.family,
            fingerprint=NO_TOKENIZER.fingerprint,
            files={},
            token_bytes=npy.write(folder / "token_bytes.npy", np.zeros(0, np.int32)),
            vocab_size=0,
            bos_id=None,
            eos_id=None,
        )
        write_synced(folder / "info.json", seal(info)[0])
        cache.tokenizer(NO_TOKENIZER.fingerprint).publish(folder)
    return info
