"""Opens each source of a recipe, and prepares those that the cache lacks."""

import functools
import shlex
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenloom.cache.cache import Cache
from tokenloom.cache.lease import Lease
from tokenloom.cache.stores import open_cached, open_standalone, reopen_cached
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.kinds.kind import TableRequest
from tokenloom.kinds.table import kind_named
from tokenloom.preparing.job import Job
from tokenloom.preparing.record_job import RecordJob
from tokenloom.preparing.user_tokenizer_job import UserTokenizerJob
from tokenloom.recipe import Recipe, RecipeLike, load_recipe
from tokenloom.select.dedupe_against import source_order
from tokenloom.select.opened import narrow, scope_of
from tokenloom.sources.groups import in_groups
from tokenloom.sources.open_source import OpenSource
from tokenloom.sources.prepared_ref import PreparedRef
from tokenloom.sources.user_functions import keeping_keys, require_trusted, with_user_functions
from tokenloom.sources.warnings import (
    about_notes,
    ask_about_losses,
    list_warnings,
    with_notes,
)
from tokenloom.storage.disk import write_note
from tokenloom.storage.location import Location
from tokenloom.store.files import StoreFiles
from tokenloom.store.npy import Unusable
from tokenloom.store.store import Store, stores_of
from tokenloom.store.vocabulary import with_own_tokenizer
from tokenloom.tokenizer import Definition, define
from tokenloom.tokenizer.added_tokens import with_tokens
from tokenloom.tokenizer.families import names_code
from tokenloom.tokenizer.user.definition import UserDefinition

if TYPE_CHECKING:
    from tokenloom.preparing.build import Built
    from tokenloom.preparing.parts import Part
    from tokenloom.preparing.tasks import Task


def prepare(recipe: RecipeLike, **overrides: Any) -> dict[str, dict[str, Store]]:
    """Tokenizes what the cache lacks, and returns {source: {split: Store}}. Synthetic sources have no store."""
    sources = SourceStores(load_recipe(recipe, **overrides))
    _, opened = in_groups(sources.recipe, sources.open_all(), sources.cache)
    return {name: stores_of(one.folder) for name, one in opened.items()}


class SourceStores:
    """Finds, prepares and opens the store of each source of a recipe."""

    def __init__(self, recipe: Recipe, run: "Callable[[Job, list[Task]], Built] | None" = None) -> None:
        """`run` builds shards in another way than `run_here`, such as on a cluster."""
        source_order(recipe)  # refuses a wrong dedupe_against before anything is tokenized
        self.recipe, self._run = recipe, run or run_here
        self.cache = Cache.at(recipe.cache_dir, recipe.base, recipe.download_bytes)
        self.lease = Lease(self.cache)
        self._shared_by_tables: dict[str, Any] = {}

    @functools.cached_property
    def definition(self) -> Definition | None:
        given = self.recipe.tokenizer
        base = self.recipe.folder_of("tokenizer")
        if names_code(given, base):
            require_trusted(self.recipe, "tokenizer")
        found = None if given is None else define(given, base, self.cache.root / "reads")
        return with_tokens(found, self.recipe.add_tokens)

    def stored(self) -> list[str]:
        """The names of the sources that have a store, in their order."""
        return [name for name, source in self.recipe.ordered() if source.synthetic is None]

    def job(self, name: str, will_build: bool = False) -> Job | None:
        """None for a source that is a store already. `will_build` says that this process will build it on a miss."""
        if self.recipe.sources[name].store is not None:
            return None
        if self.recipe.sources[name].tokens is not None:
            from tokenloom.preparing.token_job import TokenJob

            return TokenJob.of(name, self.recipe, self.definition, self.cache)
        recipe = with_user_functions(self.recipe, name, self.cache)
        job_type = UserTokenizerJob if isinstance(self.definition, UserDefinition) else RecordJob
        return job_type.of(name, recipe, self.definition, self.cache, will_build)

    def store_places(self, name: str) -> list[Location]:
        """What the source's `store` names."""
        written = self.recipe.sources[name].store or ""
        listed = [written] if isinstance(written, str) else written
        return [self.cache.locate(one, self.recipe.base) for one in listed]

    def open_stores(self, name: str) -> StoreFiles:
        """Those that the source's `store` names, as one."""
        paths = self.store_places(name)
        for path in paths:
            self.require_store(name, path)
        try:
            return open_standalone(self.cache, paths, self.lease)
        except Unusable:
            raise
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None

    def require_store(self, name: str, path: Location) -> None:
        if not (path / "manifest.json").is_file():
            inner = [found.name for found in path.children()[:100] if (found / "manifest.json").is_file()]
            remedy = (
                f"Name one of its stores: {', '.join(inner)}" if inner else "Make one with `tokenloom prepare --out`"
            )
            raise TokenloomError(f'Source "{name}": {path} is not a store (it has no manifest.json). {remedy}.')

    def open_all(self, build: bool = True) -> dict[str, OpenSource]:
        return self.narrow({name: self.open(name, build) for name in self.stored()})

    def narrow(self, opened: dict[str, OpenSource], quiet: bool = False) -> dict[str, OpenSource]:
        """Runs the selections that act on open stores. `opened` has every source that has a store."""
        stores, removals = narrow(self.recipe, {name: one.folder.whole for name, one in opened.items()}, self.cache)
        for name in () if quiet else opened:
            for removal in removals[name]:
                if message := removal.selection.review(scope_of(name, self.recipe, stores), removal):
                    _warn(name, message)
        return {name: replace(one, folder=stores[name], removals=removals[name]) for name, one in opened.items()}

    def open(self, name: str, build: bool = True, quiet: bool = False) -> OpenSource:
        """One source by itself, so its splits may still hold copies of what others hold out."""
        source = self.recipe.sources[name]
        if (folder := self._open_pinned(name)) is not None:
            opened = OpenSource(folder, hit=True)
        elif (job := self.job(name, build)) is None:
            opened = OpenSource(self.open_stores(name), hit=True)
        else:
            opened = self.open_job(job, build)
        self.lease.add(split.fingerprint for split in opened.folder.manifest.splits.values())
        opened = replace(opened, folder=with_own_tokenizer(opened.folder, self.definition))
        request = TableRequest(
            name=name,
            recipe=self.recipe,
            files=opened.folder,
            cache=self.cache,
            build=build,
            progress=_progress,
            shared=self._shared_by_tables,
        )
        opened = replace(opened, tables=kind_named(opened.folder.manifest.kind).tables(request))
        if isinstance(self.definition, UserDefinition):
            self.definition.keep_key()
        ask_about_losses(name, source, opened.folder, opened.tables)
        for message in () if quiet else list_warnings(source, opened.folder, opened.tables):
            _warn(name, message)
        return opened

    def _open_pinned(self, name: str) -> StoreFiles | None:
        """The store that a pickle names. If this machine's cache lacks it, the source's files may give it again."""
        source = self.recipe.sources[name]
        if not isinstance(pin := source.records, PreparedRef):
            return None
        self.lease.add([pin.key])
        if not self.cache.store(pin.key).is_published() and (source.files or source.tokens):
            unpinned = source.model_copy(update={"records": None})
            self.recipe = self.recipe.model_copy(update={"sources": self.recipe.sources | {name: unpinned}})
            return None
        return replace(reopen_cached(self.cache, pin.key, pin.files, self.lease), outside=pin.outside)

    def open_job(self, job: Job, build: bool = True) -> OpenSource:
        self.lease.add([job.key, job.definition.fingerprint])
        hit, built = job.path.is_published(), 0
        if not hit and not build:
            file = self.recipe.file
            command = f"`tokenloom prepare {shlex.quote(str(file))}`" if file else "`tokenloom prepare` or tl.prepare"
            why = "; ".join(job.history.changes())
            raise TokenloomError(f'Source "{job.name}" is not in {job.cache.shared}: {why}. Run {command} first.')
        if not hit:
            with keeping_keys(job.source):
                built = self._build(job)
        job.history.remember()
        write_note(self.cache.root / "used" / job.key, b"")
        names = [printable(item.name) for item in job.all_inputs]
        folder = open_cached(job.cache, job.key, names, self.lease)
        if job.notes:
            folder = with_notes(folder, job)
            if message := about_notes(job):
                _warn(job.name, message)
        folder = replace(folder, outside=job.external_tokens(folder.manifest))
        return OpenSource(folder, hit, built)

    def _build(self, job: Job) -> int:
        # Imported here, so that a warm start does not pay for it.
        from tokenloom.preparing.assemble import assemble

        tasks = job.plan_tasks()
        self.lease.add(task.key for task in tasks)
        with self.cache.writing():
            built = self._run(job, tasks)
            with self.cache.lock(job.key):
                if not job.path.is_published():
                    assemble(job, tasks, built.engines, built.spread)
        return built.shards

    def build_part(self, job: Job, part: "Part") -> tuple[int, int, int]:
        """Makes no store. Returns the part's tasks, all of the job's, and the shards that were written."""

        tasks = job.plan_tasks()
        mine = part.of(tasks, turn=self.stored().index(job.name))
        self.lease.add(task.key for task in tasks)
        with keeping_keys(job.source), self.cache.writing():
            built = self._run(job, mine).shards
            return len(mine), len({task.key for task in tasks}), built


def _progress(*arguments: Any, **named: Any) -> Any:
    from tokenloom.preparing.progress import Progress  # a warm start does not pay for it

    return Progress(*arguments, **named)


def _warn(source: str, message: str) -> None:
    warnings.warn(printable(f'Source "{source}": {message}'), TokenloomWarning, stacklevel=4)


def run_here(job: Job, tasks: "list[Task]", meanwhile: Callable[[], None] | None = None) -> "Built":
    """`build_shards`, which a warm start does not import."""
    from tokenloom.preparing.build import build_shards

    return build_shards(job, tasks, meanwhile=meanwhile)
