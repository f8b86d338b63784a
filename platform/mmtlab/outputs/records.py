"""The record types that the results of studies and of evaluations share."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mmtlab.storage import StoragePath, read_record, write_record
from mmtlab.utils.errors import InputError


class Record(BaseModel):
    # extra="allow" preserves the keys that a later release adds within the same format.
    model_config = ConfigDict(
        frozen=True, extra="allow", defer_build=True, use_attribute_docstrings=True
    )


class StoredRecord(Record):
    """A record that is a file of its own."""

    @classmethod
    def read(cls, path: StoragePath) -> Self:
        """Read a file of this or any earlier release.

        Args:
            path: The file.

        Returns:
            The results. Fields that the file lacks have their defaults.

        Raises:
            InputError: If the file is damaged or has a later format.
        """
        try:
            return cls.model_validate(read_record(path))
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise InputError(
                f"{path} is damaged ({key}: {first_error['msg']}). Restore it, or delete it."
            ) from None

    def write(self, path: StoragePath) -> None:
        """Write the results to the file `path`, atomically."""
        write_record(path, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the file, without its `format` key."""
        return self.model_dump(exclude_unset=True)


class DifferenceEntry(Record):
    """A score difference over images and seeds, Bonferroni-corrected for its family of tests."""

    difference: float
    low: float
    """The lower bound of the confidence interval."""
    high: float
    """The upper bound of the confidence interval."""
    p_value: float
    detectable: float
    """The minimum detectable gain at 80% power."""
