"""From a tensor to statistics, tiles and thumbnails."""
