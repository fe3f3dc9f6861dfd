"""Process groups for every node of a layout."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise import _compat
from rankwise.backend.rendezvous import machine_id
from rankwise.distributed.agreement import gather_from_all, require_same
from rankwise.distributed.group import Group
from rankwise.distributed.launch import DEFAULT_TIMEOUT, choose_device, find_job, world
from rankwise.distributed.launch.resources import DEVICE_ARGUMENT, claim_device
from rankwise.distributed.roles import ROLE_AXES, Roles, role_ranks
from rankwise.errors import InputError
from rankwise.layout import WORLD, Layout, Node
from rankwise.layout.node import Hosts
from rankwise.layout.text import tree_text


class Mesh:
    """A layout on running ranks. `rankwise.init` makes one."""

    def __init__(self, layout: Layout, device: torch.device, hosts: Hosts, timeout: timedelta) -> None:
        self.layout = layout
        self.device = device
        self.hosts = hosts
        self._rank = dist.get_rank()
        self._timeout = timeout
        # Keyed by the lists of world ranks, so that nodes with the same ranks share one group.
        self._by_members: dict[tuple[tuple[int, ...], ...], Any] = {}
        if timeout == _default_group_timeout():
            self._by_members[(tuple(range(layout.world_size)),)] = dist.group.WORLD
        self._by_name = {name: self._own_group(layout.groups(name)) for name in (WORLD, *layout.names)}

    def group(self, name: str = WORLD) -> dist.ProcessGroup:
        """This rank's process group at a node. A node of size 1 has a real group too."""
        return self._by_name[self.layout.node(name).name]

    def subgroup(self, name: str, positions: Iterable[int]) -> dist.ProcessGroup | None:
        """The ranks at these positions of this rank's group, or None if it is not one. Every rank must call this."""
        chosen = sorted(set(positions))
        if not chosen or chosen[0] < 0 or chosen[-1] >= self.size(name):
            raise InputError(f"{name} has positions 0 to {self.size(name) - 1}. Choose some of those, not {chosen}.")
        return self._own_group([[ranks[position] for position in chosen] for ranks in self.layout.groups(name)])

    @cached_property
    def roles(self) -> Roles:
        """The groups that training uses, for a layout of its axes alone. The first use is collective."""
        members = {role: role_ranks(self.layout, role) for role in ROLE_AXES}
        groups = {role: self._own_group(ranks) if len(ranks[0]) > 1 else None for role, ranks in members.items()}
        if groups["expert"] is not None:  # a group of its own, or tokens would queue behind gradient reductions
            groups["expert"], _ = dist.new_subgroups_by_enumeration(members["expert"], timeout=self._timeout)
        groups["world"] = dist.group.WORLD
        return Roles(**{role: Group(group, self.device) for role, group in groups.items()})

    def hosts_of(self, group: Group) -> list[str]:
        """Collective: a name for each member's host. Unlike `hosts`, it tells apart containers with one host name."""
        return group.all_gather_object(machine_id() or socket.gethostname())

    def _own_group(self, groups: list[list[int]]) -> Any:
        key = tuple(map(tuple, groups))
        if key not in self._by_members:
            self._by_members[key], _ = dist.new_subgroups_by_enumeration(groups, timeout=self._timeout)
        return self._by_members[key]

    def rank(self, name: str = WORLD) -> int:
        """This rank's position in that group."""
        return self.layout.node(name).coordinate(self._rank)

    def size(self, name: str = WORLD) -> int:
        return self.layout.size(name)

    def device_mesh(self, *names: str) -> DeviceMesh:
        """The same placement and groups for FSDP2 and DTensor, with one dimension for each of `names`.

        By default they are the leaves, last first, since a DeviceMesh's last dimension is closest together.
        """
        names = names or self.layout.leaves[::-1]
        nodes = [self.layout.node(name) for name in names]
        ranks = _ranks_along(nodes, self._rank)
        if ranks.unique().numel() < ranks.numel():
            raise InputError(f"The nodes {', '.join(names)} overlap. Name a node or its children, and each once.")
        groups = [self.group(name) for name in names]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)

    def __repr__(self) -> str:
        return f"Mesh({self.layout.spec()}, rank {self._rank}, {self.device})"

    def __str__(self) -> str:
        return tree_text(self.layout.root, self.hosts)


def init(
    layout: Layout,
    *,
    backend: str = "rankwise",
    device: str | torch.device | None = None,
    timeout: float | timedelta | None = None,
    verbose: bool = False,
) -> Mesh:
    """Make the layout's process groups. Every rank must call this, with the same layout.

    The default group is reused where there is one. Otherwise it is made with `backend`, from what torchrun, srun,
    mpirun or RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT say, or for this process alone. `device` is "cpu" or
    "cuda", by default the GPU where there is one. `timeout` is by default the default group's.
    With `verbose`, rank 0 prints the tree and which groups cross hosts.
    """
    if not isinstance(layout, Layout):
        raise InputError(f"rankwise.init takes a Layout, such as rankwise.Layout(dp=-1), not {layout!r}.")
    kind = choose_device(None if device is None else str(device), DEVICE_ARGUMENT)
    if not dist.is_initialized():
        limit = DEFAULT_TIMEOUT if timeout is None else timeout
        _join(layout, world.GroupSettings.checked(backend, kind, limit, DEVICE_ARGUMENT))
    own_device = _own_device(kind)
    layout, hosts = _require_same_layout(layout)
    mesh = Mesh(layout, own_device, hosts, _default_group_timeout() if timeout is None else world.as_timeout(timeout))
    if verbose and mesh.rank() == 0:
        print(mesh, flush=True)
    return mesh


def _join(layout: Layout, settings: world.GroupSettings) -> None:
    job = find_job()
    if job is not None:
        world.join(job, settings)
        return
    try:
        layout.resolve(1)
    except InputError as error:
        raise InputError(f"{error} No launcher started this process: use torchrun, srun or mpirun.") from None
    world.join_locally(dist.HashStore(), 0, 1, settings)


def _own_device(kind: str) -> torch.device:
    """A GPU that the script has already chosen is kept. GPU 0 is also what no choice looks like."""
    if kind == "cuda" and torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return torch.device("cuda", torch.cuda.current_device())
    job = find_job()
    return claim_device(kind, dist.get_rank() if job is None or job.local_rank is None else job.local_rank)


def _require_same_layout(layout: Layout) -> tuple[Layout, Hosts]:
    """Compare the ranks' trees before anything depends on them, so that every rank raises or none does."""
    world_size = dist.get_world_size()
    template = "The layout differs between ranks. Give all the same tree, in one order:{listing}"
    spec = layout.spec()
    with suppress(InputError):  # raised below, once the ranks are known to agree
        spec = layout.resolve(world_size).spec()
    require_same({"layout": spec}, template=template)
    return layout.resolve(world_size), Hosts(gather_from_all(socket.gethostname()))


def _default_group_timeout() -> timedelta:
    """torch gives a new group its own default timeout, not its parent's, and has no public way to read one."""
    return _compat.group_timeout(dist.group.WORLD) or DEFAULT_TIMEOUT


def _ranks_along(nodes: list[Node], rank: int) -> torch.Tensor:
    """The world ranks that differ from `rank` only at these nodes, with one dimension a node."""
    ranks = torch.tensor(rank, device="cpu")
    for node in nodes:
        ranks = ranks.unsqueeze(-1) + (torch.arange(node.size, device="cpu") - node.coordinate(rank)) * node.stride
    return ranks
