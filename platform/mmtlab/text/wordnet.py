"""The noun senses of WordNet 3.0, and their hypernyms."""

from pathlib import Path

_HYPERNYM_POINTERS = ("@", "@i")


class WordNetNouns:
    def __init__(self, directory: Path) -> None:
        self._index, self._data = (
            {
                key: rest
                for line in (directory / name).read_text(encoding="ascii").splitlines()
                for key, _, rest in [line.partition(" ")]
            }
            for name in ("index.noun", "data.noun")
        )

    def get_senses(self, noun: str) -> list[str]:
        """Return the synset offsets of `noun`, most frequent first."""
        fields = self._index.get(noun, "n 0").split()
        return fields[len(fields) - int(fields[1]) :]

    def collect_hypernyms(self, *senses: str) -> set[str]:
        """Return `senses` and their transitive hypernyms."""
        hypernyms = set(senses)
        for sense in senses:
            fields = self._data[sense].partition("|")[0].split()
            hypernyms |= self.collect_hypernyms(
                *(fields[n + 1] for n, x in enumerate(fields) if x in _HYPERNYM_POINTERS)
            )
        return hypernyms

    def are_related(self, first: str, second: str) -> bool:
        """Whether any sense of one noun equals, or is a hypernym of, a sense of the other."""
        first_senses, second_senses = self.get_senses(first), self.get_senses(second)
        return bool(
            self.collect_hypernyms(*first_senses) & {*second_senses}
            or self.collect_hypernyms(*second_senses) & {*first_senses}
        )

    def is_physical(self, noun: str) -> bool:
        return self.get_senses("physical_entity")[0] in self.collect_hypernyms(
            *self.get_senses(noun)[:1]
        )
