"""Running work on partitions of rows, on threads or on a Dask cluster."""
