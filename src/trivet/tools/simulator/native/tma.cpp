// The tensor memory accelerator (TMA), which gathers a box of a tensor into swizzled rows of shared memory.
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr int MAX_AXES = 5;

// Written by tensor_maps.py, which has checked it. Every array is indexed by axis.
struct alignas(64) TensorMap {
  long long address, axes, im2col, rounds_to_tf32;
  long long shape[MAX_AXES], strides[MAX_AXES], box[MAX_AXES], steps[MAX_AXES], lower[MAX_AXES], upper[MAX_AXES];

  long long itemsize() const { return strides[0]; }
};

const TensorMap &map_at(Site site, Address address) {
  void *const *maps = launch.arguments + strlen(launch.kernel->access);
  for (unsigned index = 0; index < launch.kernel->maps; ++index)
    if (address == reinterpret_cast<Address>(maps[index])) return *static_cast<TensorMap *>(maps[index]);
  fault("gave %s an address that is not one of the kernel's tensor maps", site);
}

// The positions that a copy takes along one axis: from `at` by `step` up to `last`, and then again from `first`.
struct AxisCursor {
  long long at, first, last, step, offset;
};

AxisCursor cursor_along(Site site, const TensorMap &map, const TmaLoad &copy, int axis) {
  const long long at = copy.coordinates[axis];
  if (!map.im2col) return {at, at, at + map.box[axis] - 1, 1, 0};
  if (axis == map.axes - 1) return {at, at, at + map.box[1], 1, 0};
  const long long first = map.lower[axis], last = map.shape[axis] - 1 + map.upper[axis];
  if (at < first || at > last)
    fault("gave %s the coordinate %lld on axis %d, outside the map's %lld to %lld", site, at, axis, first, last);
  const int offset = copy.offsets[axis - 1], limit = 1 << 16 / (map.axes - 2);
  if (offset < 0 || offset >= limit) fault("gave %s the offset %d, outside 0 to %d", site, offset, limit - 1);
  return {at, first, last, map.steps[axis], offset};
}

// Fill `box` with the bytes that the copy writes to its destination.
void gather(Site site, const TensorMap &map, const TmaLoad &copy, unsigned bytes, unsigned char *box) {
  AxisCursor cursors[MAX_AXES];
  for (int axis = 1; axis < map.axes; ++axis) cursors[axis] = cursor_along(site, map, copy, axis);
  const unsigned swizzle_bytes = map.itemsize() * map.box[0];
  memset(box, 0, bytes);
  for (unsigned row = 0; row < bytes; row += swizzle_bytes) {
    long long source = map.address;
    bool inside = true;
    for (int axis = 1; axis < map.axes; ++axis) {
      const long long at = cursors[axis].at + cursors[axis].offset;
      inside &= 0 <= at && at < map.shape[axis];
      if (inside) source += at * map.strides[axis];
    }
    for (unsigned chunk = 0; inside && chunk < swizzle_bytes; chunk += 16) {
      const long long first = copy.coordinates[0] + chunk / map.itemsize();
      const long long left = (map.shape[0] - first) * map.itemsize();
      if (first < 0 || left <= 0) continue;
      unsigned char *to = box + (swizzled(copy.to + row + chunk, swizzle_bytes) - copy.to);
      memcpy(to, reinterpret_cast<const void *>(source + first * map.itemsize()), left < 16 ? left : 16);
      unsigned *words = reinterpret_cast<unsigned *>(to);
      for (int i = 0; map.rounds_to_tf32 && i < 4; ++i) words[i] = round_to_tf32(words[i]);
    }
    for (AxisCursor *on = cursors + 1; on < cursors + map.axes && (on->at += on->step) > on->last; ++on)
      on->at = on->first;
  }
}

}  // namespace

void prefetch_tensormap(Site site, Address map) { map_at(site, map); }

void start_tma_load(Site site, const TmaLoad &copy) {
  require_grid_dependency_wait();
  const TensorMap &map = map_at(site, copy.map);
  if (map.axes != copy.axes || map.im2col != (copy.offsets != nullptr))
    fault("gave %s a map of %lld axes, for %s", site, map.axes, map.im2col ? "im2col" : "tiles");
  if (const int multiple = 16 / map.itemsize(); copy.coordinates[0] % multiple)
    fault("gave %s a misaligned first coordinate, %d, which must be a multiple of %d", site, copy.coordinates[0],
          multiple);
  long long bytes = map.itemsize();
  for (int axis = 0; axis < (map.im2col ? 2 : map.axes); ++axis) bytes *= map.box[axis];
  if (bytes > launch.shared_bytes) fault("gave %s a box of %lld bytes, more than its shared memory", site, bytes);

  alignas(16) static unsigned char box[MAX_SHARED];
  const SharedLocation to = cluster_shared(site, copy.to, bytes, 128);
  gather(site, map, copy, bytes, box);
  if (!copy.cta_mask) return write_async(site, to, box, bytes, copy.barrier);
  if (!*copy.cta_mask) fault("gave %s an empty mask", site);
  for (unsigned other = 0; other < 16; ++other) {
    if (!(*copy.cta_mask >> other & 1)) continue;
    unsigned its_box, its_barrier;
    mapa(site, its_box, copy.to, other);
    mapa(site, its_barrier, copy.barrier, other);
    write_async(site, cluster_shared(site, its_box, bytes, 128), box, bytes, its_barrier);
  }
}

}  // namespace trivet::ptx
