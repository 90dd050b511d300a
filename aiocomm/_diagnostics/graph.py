"""Where the edges of a directed graph end up. Linear, and not recursive: chains have thousands of links."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def sinks(starts: Iterable[Node], edges: Callable[[Node], Sequence[Node]]) -> list[set[Node]]:
    """The strongly connected components that `starts` reach and that no edge leaves (Tarjan)."""
    order: dict[Node, int] = {}
    lowest: dict[Node, int] = {}  # of the nodes whose component is still open
    open_nodes: list[Node] = []
    found = []
    for start in starts:
        path = [] if start in order else [(start, iter(edges(start)))]
        while path:
            node, successors = path[-1]
            if node not in order:
                order[node] = lowest[node] = len(order)
                open_nodes.append(node)
            if (unseen := next((each for each in successors if each not in order), None)) is not None:
                path.append((unseen, iter(edges(unseen))))
                continue
            path.pop()
            lowest[node] = min([lowest[node], *(lowest[each] for each in edges(node) if each in lowest)])
            if lowest[node] == order[node]:
                component: set[Node] = set()
                while node not in component:
                    del lowest[open_nodes[-1]]
                    component.add(open_nodes.pop())
                if all(each in component for member in component for each in edges(member)):
                    found.append(component)
    return found


def shortest_path(
    starts: Iterable[Node], goals: Container[Node], edges: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    """From one of `starts` to one of `goals`, both included. Empty if there is no way."""
    previous: dict[Node, Node | None] = dict.fromkeys(starts)
    queue = deque(previous)
    while queue:
        node = queue.popleft()
        if node in goals:
            path = [node]
            while (before := previous[path[-1]]) is not None:
                path.append(before)
            return path[::-1]
        for each in edges(node):
            if each not in previous:
                previous[each] = node
                queue.append(each)
    return []
