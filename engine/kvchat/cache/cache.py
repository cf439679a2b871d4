"""Hands out a sequence that already holds the longest known prefix of a prompt."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from kvchat.cache import disk
from kvchat.cache.blocks import (
    BLOCK_TOKENS,
    Block,
    BlockKey,
    Tokens,
    as_tokens,
    chain,
    shared_length,
)
from kvchat.cache.boundaries import Boundaries
from kvchat.cache.memory import MemoryStore
from kvchat.core.events import CacheKind
from kvchat.runtime.base import KV, Adapter, Runtime, Sequence
from kvchat.runtime.vision import FIRST_IMAGE_ID, images_end

_MAX_LIVE = 4
_WORTH_WAITING = 8  # Fewer tokens than this are quicker to compute twice than to wait a pass for.
_SAVED_AT_ONCE = 4 * BLOCK_TOKENS
_WORTH_A_FILE = 4  # Fewer tokens than this are quicker to compute than to read.
_SHARE_FOR_ONE_CHAT = 7 / 8  # Of the disk budget, so that a long chat never evicts its own start.
_IMAGE_OBSTACLE = "OGA can neither add an image to a sequence nor cut one off"


@dataclass(frozen=True)
class Namespace:
    """What two requests must have in common, besides their tokens, to share KV."""

    scope: str = ""
    exact: bool = False
    adapter: Adapter | None = None
    is_long: bool = False
    """The side of long RoPE's switch."""

    @property
    def readable(self) -> tuple["Namespace", ...]:
        """Exact KV is good for anyone, but an exact run must not inherit inexact bits."""
        return (self,) if self.exact else (self, replace(self, exact=True))


@dataclass(eq=False)
class Lease:
    """A sequence that one request has to itself, until it releases it."""

    sequence: Sequence
    asked_in: Namespace
    owner: str
    reused: int = 0
    kind: CacheKind = "cold"
    obstacle: str = ""
    """What kept the runtime from using more of what was live."""
    prompt: Tokens = field(default_factory=lambda: as_tokens([]))
    """What other requests may copy from the sequence while this one runs."""
    saved: int = 0
    """How far `save_so_far` has come."""
    revoked: bool = False
    """Whether the cache was cleared meanwhile, so that nothing of this request may stay."""

    @property
    def namespace(self) -> Namespace:
        """That of the KV as it is now: a reply may have crossed long RoPE's switch."""
        return replace(self.asked_in, is_long=self.sequence.is_long)


class Cache:
    """The KV that outlives a request: live sequences, and snapshots in memory and on disk.

    If the runtime has snapshots, one sequence stays live, and other chats are restored into it.
    If not, a few sequences stay live, as many as the memory budget allows.
    """

    def __init__(
        self,
        runtime: Runtime,
        memory: int,
        folder: Path,
        disk_budget: int,
        control_tokens: frozenset[int],
    ) -> None:
        self._runtime = runtime
        self._live: dict[Sequence, Lease] = {}
        """The idle sequences, each with its last lease. The most recently used is last."""
        self._leased: list[Lease] = []
        self._boundaries = Boundaries(control_tokens)
        self.memory = MemoryStore(memory)
        self._disk = disk.DiskStore(folder, disk_budget, runtime.profile)

    def take(
        self, ids: list[int], window: int, namespace: Namespace, owner: str, *, reuse: bool
    ) -> Lease:
        """Find the longest known prefix of `ids`, and lease a sequence that holds just that.

        The last token is never reused, since the reply needs the logits that follow it.
        """
        wanted = as_tokens(ids[:-1] if reuse else [])
        self._save_running_prompt(wanted, namespace)
        if namespace.scope:
            # Cut first, so that nothing below depends on what lies beyond the boundary.
            known = self.known_length(wanted, namespace, on_disk=True)
            wanted = wanted[: self.shareable(wanted, namespace, known)]
        sequence, kept, obstacle = self._choose(wanted, namespace, window, len(ids), owner)
        self._live.pop(sequence, None)
        kind: CacheKind = "extend" if kept == len(sequence.tokens) else "rewind"
        sequence.truncate(kept)
        sequence.adapt(namespace.adapter)
        sequence.is_long = namespace.is_long
        sequence.reserve(len(ids) + 1)
        if self._runtime.abilities.snapshots:
            for source in namespace.readable:
                kind = self._restore(sequence, ids[: len(wanted)], source) or kind
        reused = self.shareable(wanted, namespace, len(sequence.tokens))
        if reused < len(sequence.tokens):
            sequence.truncate(reused)
        lease = Lease(sequence, namespace, owner, reused, kind if reused else "cold", obstacle)
        lease.prompt = as_tokens(ids if reuse else [])
        self._leased.append(lease)
        return lease

    def is_coming(self, prompt: Tokens, namespace: Namespace) -> bool:
        """Whether a running request has yet to compute a prefix that this prompt could reuse."""
        for lease, shared in self._running_prompts(prompt[:-1], namespace):
            worth = len(lease.sequence.tokens) + _WORTH_WAITING
            # How long a request waits must give away no more than what it reuses does.
            if shared >= worth and self.shareable(prompt, namespace, shared) >= worth:
                return True
        return False

    def save(self, lease: Lease, prompt_tokens: int, *, on_disk: int | None = None) -> None:
        """Snapshot whatever of the sequence isn't stored yet, or on disk only its first tokens."""
        tokens, root = as_tokens(lease.sequence.tokens), self._root(lease.namespace)
        if lease.namespace.scope and len(tokens) >= prompt_tokens:
            for end in (prompt_tokens - 1, prompt_tokens, len(tokens)):
                self._boundaries.remember(root, tokens[:end])
        if self._runtime.abilities.snapshots:
            keys = list(chain(root, tokens))
            self._save_in_memory(lease, keys)
            if self._disk.budget:
                if on_disk is not None:
                    keys = list(chain(root, tokens[:on_disk]))
                self._save_on_disk(lease, keys)

    def save_so_far(self, lease: Lease, computed: int) -> None:
        """Beside other requests, snapshot whole blocks now: all at the end would hold them up."""
        whole = computed - computed % BLOCK_TOKENS
        may_store = self._runtime.abilities.snapshots and len(lease.prompt) and not lease.revoked
        if may_store and len(self._leased) > 1 and whole > lease.saved:
            lease.saved = min(whole, max(lease.saved, lease.reused) + _SAVED_AT_ONCE)
            tokens = as_tokens(lease.sequence.tokens[: lease.saved - lease.saved % BLOCK_TOKENS])
            self._save_in_memory(lease, list(chain(self._root(lease.namespace), tokens)))

    def release(self, lease: Lease) -> None:
        self._leased.remove(lease)
        if lease.revoked:
            lease.sequence.close()
            return
        self._live[lease.sequence] = lease
        while self._runtime.abilities.snapshots and len(self._live) > 1:
            self._close_oldest()

    def known_length(self, tokens: Tokens, namespace: Namespace, *, on_disk: bool) -> int:
        """How many of these tokens are live or in memory, or perhaps on disk."""
        lengths = [self._shared(sequence, tokens, namespace) for sequence in self._live]
        for source in namespace.readable:
            for key in chain(self._root(source), tokens):
                shared = self.memory.closest(key)[0]
                if on_disk and self._disk.budget and shared < len(key.tokens):
                    shared = max(shared, self._disk.closest(key)[0])
                lengths.append(key.start + shared)
                if shared < BLOCK_TOKENS:
                    break
        return max(lengths, default=0)

    def shareable(self, tokens: Tokens, namespace: Namespace, length: int) -> int:
        """How much of a prefix of this length the scope lets one request have from another."""
        if not namespace.scope:
            return length
        # A boundary counts only if the request that set it left KV here too. Otherwise a client
        # could set one at the end of a guess, and see whether someone else's KV reaches that far.
        roots = map(self._root, namespace.readable)
        return max(self._boundaries.floor(root, tokens, length) for root in roots)

    @property
    def live_tokens(self) -> int:
        return sum(len(lease.sequence.tokens) for lease in (*self._live.values(), *self._leased))

    def clear(self, owner: str | None = None) -> None:
        """Forget everything, or what one chat stored."""
        self.close_idle()
        for lease in self._leased:
            lease.revoked |= owner in (None, lease.owner)
        self.memory.clear(owner)
        if self._disk.budget:
            self._disk.flush()
            disk.clear(self._disk.folder, owner)

    def close(self) -> None:
        for lease in self._leased:
            lease.revoked = True
        self.close_idle()
        self.memory.clear()
        self._disk.close()

    def close_idle(self) -> None:
        while self._live:
            self._close_oldest()

    def _root(self, namespace: Namespace) -> str:
        checksum = namespace.adapter.checksum if namespace.adapter else ""
        sides = (namespace.exact, namespace.is_long)
        return repr((self._runtime.identity, namespace.scope, *sides, checksum))

    def _running_prompts(self, tokens: Tokens, namespace: Namespace) -> list[tuple[Lease, int]]:
        """Each running request that these tokens may copy from, and how far they agree."""
        if not (self._runtime.abilities.snapshots and self.memory.budget):
            return []
        return [
            (lease, shared_length(lease.prompt, tokens))
            for lease in self._leased
            if lease.namespace in namespace.readable and not lease.revoked
        ]

    def _save_running_prompt(self, wanted: Tokens, namespace: Namespace) -> None:
        """Requests that arrive together often share a prefix, which only the first need compute."""
        # Even the time that this takes may depend only on what the scope lets the request have.
        computed = {
            lease: self.shareable(wanted, namespace, min(shared, len(lease.sequence.tokens)))
            for lease, shared in self._running_prompts(wanted, namespace)
        }
        if computed:
            best = max(computed, key=computed.__getitem__)
            tokens = best.prompt[: computed[best]]
            self._save_in_memory(best, list(chain(self._root(best.namespace), tokens)))

    def _save_in_memory(self, lease: Lease, keys: list[BlockKey]) -> None:
        per_token = self._runtime.profile.kv_bytes_per_token
        # From the end, so that a chain is evicted from its end, and what remains is still a prefix.
        for key in reversed(keys):
            shared, block = self.memory.closest(key)
            if block and shared == len(key.tokens):
                self.memory.touch(block)
            elif key.stop * per_token <= self.memory.budget:
                self.memory.add(Block(key, lease.sequence.read(key.start, key.stop), lease.owner))

    def _save_on_disk(self, lease: Lease, keys: list[BlockKey]) -> None:
        per_token = self._runtime.profile.kv_bytes_per_token
        for key in reversed(keys):
            fits = key.stop * per_token <= self._disk.budget * _SHARE_FOR_ONE_CHAT
            if fits and self._disk.closest(key)[0] < len(key.tokens):
                block = self.memory.closest(key)[1]
                same = block and block.key.name == key.name
                kv = block.kv if block and same else lease.sequence.read(key.start, key.stop)
                self._disk.add(Block(key, kv, lease.owner))
        self._disk.touch(keys)

    def _close_oldest(self) -> None:
        oldest = next(iter(self._live))
        del self._live[oldest]
        oldest.close()

    def _choose(
        self, wanted: Tokens, namespace: Namespace, window: int, goal: int, owner: str
    ) -> tuple[Sequence, int, str]:
        """A live sequence to use, how much of it stays, and why no more does.

        That is the one with the longest usable prefix. If none has any, it is a new one while the
        budget allows, and then the one that was used longest ago.
        """
        abilities = self._runtime.abilities
        best, kept, shared, obstacle = None, 0, 0, ""
        for sequence in self._live:
            common = self._shared(sequence, wanted, namespace)
            usable = sequence.keepable(common, goal) if sequence.window >= window else 0
            blocked = self._image_in_the_way(sequence, wanted, common)
            if common > shared:
                shared, obstacle = common, _IMAGE_OBSTACLE if blocked else self._obstacle(window)
            if abilities.append and usable > kept and not blocked:
                best, kept = sequence, usable
        obstacle = obstacle if shared > kept else ""
        size = window * self._runtime.profile.kv_bytes_per_token
        several = abilities.append and not abilities.snapshots
        limit = min(_MAX_LIVE, 1 + self.memory.budget // size) if several else 1
        if best is not None:
            # A cut can't be undone here, so another chat's sequence may lose at most half.
            own = owner and self._live[best].owner == owner
            if limit == 1 or own or kept >= len(best.tokens) - kept:
                return best, kept, obstacle
            obstacle = "the runtime has no snapshots, and another chat's sequence was spared"
        if len(self._live) >= limit:
            oldest = next(iter(self._live))
            if oldest is best:
                return oldest, kept, ""
            if oldest.window >= window:
                return oldest, 0, obstacle
            self._close_oldest()
        return self._runtime.open(window), 0, obstacle

    def _image_in_the_way(self, sequence: Sequence, wanted: Tokens, common: int) -> bool:
        if self._runtime.abilities.late_images:
            return False
        return images_end(sequence.tokens) > common or bool(any(wanted[common:] >= FIRST_IMAGE_ID))

    def _obstacle(self, window: int) -> str:
        abilities = self._runtime.abilities
        if not abilities.append:
            return "the runtime can't append to a sequence twice"
        if any(sequence.window < window for sequence in self._live):
            return "the window grew"
        return "the runtime can't rewind"

    def _shared(self, sequence: Sequence, tokens: Tokens, namespace: Namespace) -> int:
        usable = self._live[sequence].namespace in namespace.readable
        return shared_length(as_tokens(sequence.tokens), tokens) if usable else 0

    def _restore(
        self, sequence: Sequence, ids: list[int], namespace: Namespace
    ) -> CacheKind | None:
        """Extend the sequence from snapshots, and say which was the slowest store used."""
        kind: CacheKind | None = None
        for key in chain(self._root(namespace), as_tokens(ids)):
            have = len(sequence.tokens) - key.start
            if have < 0:
                break
            if have >= len(key.tokens):
                continue
            shared, kv, source = self._best_block(key, have)
            if kv is not None:
                sequence.write(ids[key.start + have : key.start + shared], kv[:, :, have:shared])
                kind = "disk" if kind == "disk" else source
        return kind

    def _best_block(self, key: BlockKey, have: int) -> tuple[int, KV | None, CacheKind]:
        shared, block = self.memory.closest(key)
        if shared < len(key.tokens) and self._disk.budget:
            on_disk, source = self._disk.closest(key)
            # A full block is worth it for any gain, since the chain may go on beyond it.
            worth = on_disk == BLOCK_TOKENS or on_disk >= max(shared, have) + _WORTH_A_FILE
            if source and worth and (kv := self._disk.load(source)) is not None:
                return on_disk, kv, "disk"
        if block and shared > have:
            return shared, block.kv, "restore"
        return shared, None, "restore"
