// Where the query rows are the columns of a product, a thread has a part of a quarter of them.
#pragma once

// For a thread's own row r: its place in the block, and its first sum in a product. The second is two further on.
__device__ inline int block_row(int r) { return r / 2 * 8 + lane_index() % 4 * 2 + r % 2; }
__device__ constexpr int first_sum(int r) { return r / 2 * 4 + r % 2; }
