"""Minimum cut of a directed graph, by Dinic's maximum flow."""

from collections import deque
from collections.abc import Hashable

SOURCE, SINK = "source", "sink"


class Network:
    """Edges are stored in pairs: edge `e ^ 1` is the reverse of edge `e`."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
        self._leaving: list[list[int]] = [[], []]
        self._head: list[int] = []
        self._room: list[float] = []

    def _number(self, vertex: Hashable) -> int:
        if vertex not in self._numbers:
            self._numbers[vertex] = len(self._leaving)
            self._leaving.append([])
        return self._numbers[vertex]

    def connect(self, tail: Hashable, head: Hashable, capacity: float) -> None:
        """The capacity is an int, or `math.inf` for an edge that must not be cut."""
        start, end = self._number(tail), self._number(head)
        self._leaving[start].append(len(self._head))
        self._leaving[end].append(len(self._head) + 1)
        self._head += (end, start)
        self._room += (capacity, 0)

    def sink_side(self) -> set[Hashable]:
        """The vertices on the sink's side of the minimum cut that lies nearest to the sink."""
        while (distance := self._distances_to_sink())[0] >= 0:
            self._saturate(distance)
        return {vertex for vertex, number in self._numbers.items() if distance[number] >= 0}

    def _distances_to_sink(self) -> list[int]:
        """Over edges with room left; -1 where there is no such path."""
        distance = [-1] * len(self._leaving)
        distance[1] = 0
        queue = deque([1])
        while queue:
            vertex = queue.popleft()
            for edge in self._leaving[vertex]:
                neighbour = self._head[edge]
                if self._room[edge ^ 1] > 0 and distance[neighbour] < 0:
                    distance[neighbour] = distance[vertex] + 1
                    if neighbour != 0:
                        queue.append(neighbour)
        return distance

    def _saturate(self, distance: list[int]) -> None:
        """Fills every path from the source on which each step comes nearer to the sink.

        The source's own edges may start anywhere, so that parts of different depths all advance in one phase.
        """
        tried = [0] * len(self._leaving)
        path: list[int] = []
        while True:
            vertex = self._head[path[-1]] if path else 0
            if vertex == 1:
                amount = min(self._room[edge] for edge in path)
                if amount == float("inf"):
                    raise ValueError("no cut of finite capacity separates the source from the sink")
                for edge in path:
                    self._room[edge] -= amount
                    self._room[edge ^ 1] += amount
                del path[next(step for step, edge in enumerate(path) if self._room[edge] == 0) :]
            elif tried[vertex] == len(self._leaving[vertex]):
                if not path:
                    return
                tried[self._head[path.pop() ^ 1]] += 1
            else:
                edge = self._leaving[vertex][tried[vertex]]
                head = self._head[edge]
                nearer = distance[head] >= 0 if vertex == 0 else head != 0 and distance[head] == distance[vertex] - 1
                if nearer and self._room[edge] > 0:
                    path.append(edge)
                else:
                    tried[vertex] += 1
