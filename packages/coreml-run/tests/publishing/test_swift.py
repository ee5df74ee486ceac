"""What can be told of the Swift package without a compiler."""

import io
import zipfile

from ckpt_run.model.bundles import SWIFT_BYTES, SWIFT_ZIPPED_BYTES
from coreml_run.publishing import swift


def test_the_package_keeps_to_the_room_that_budgets_leave_it():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, data in swift.package_files().items():
            writer.writestr(name, data)
    assert 0.85 * SWIFT_BYTES < swift.package_bytes() <= SWIFT_BYTES
    assert 0.85 * SWIFT_ZIPPED_BYTES < archive.tell() <= SWIFT_ZIPPED_BYTES


def test_no_file_names_the_type_that_intel_macs_lack():
    assert [name for name, data in swift.package_files().items() if b"Float16" in data] == []
