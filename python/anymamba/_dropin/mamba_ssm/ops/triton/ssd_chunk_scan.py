"""Each chunk's outputs, in plain torch."""

from anymamba._reference.ssd_chunks import chunk_scan, chunk_scan_ref

__all__ = ["chunk_scan", "chunk_scan_ref"]
