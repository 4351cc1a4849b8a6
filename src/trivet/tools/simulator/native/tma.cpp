// The copy engine, which gathers a box of a tensor into swizzled lines of shared memory.
#include <string.h>

#include "models.h"

namespace trivet::ptx {
namespace {

constexpr int MAX_AXES = 5;

// Written by tensor_maps.py, which has checked it. Every array is indexed by axis.
struct alignas(64) TensorMap {
  long long address, axes, windows;
  long long shape[MAX_AXES], strides[MAX_AXES], box[MAX_AXES], steps[MAX_AXES], lower[MAX_AXES], upper[MAX_AXES];
};

const TensorMap &map_at(Site site, Address address) {
  void *const *maps = launch.arguments + strlen(launch.kernel->access);
  for (unsigned index = 0; index < launch.kernel->maps; ++index)
    if (address == reinterpret_cast<Address>(maps[index])) return *static_cast<TensorMap *>(maps[index]);
  fault("gave %s an address that is not one of the kernel's tensor maps", site);
}

// The positions that a copy takes along one axis: from `at` by `step` up to `last`, and then again from `first`.
struct Walk {
  long long at, first, last, step, tap;
};

Walk walk_along(Site site, const TensorMap &map, const TensorCopy &copy, int axis) {
  const long long at = copy.corner[axis];
  if (!map.windows) return {at, at, at + map.box[axis] - 1, 1, 0};
  if (axis == map.axes - 1) return {at, at, at + map.box[1], 1, 0};
  const Walk walk = {at, map.lower[axis], map.shape[axis] - 1 + map.upper[axis], map.steps[axis], copy.tap[axis - 1]};
  if (at < walk.first || at > walk.last)
    fault("gave %s the corner %lld on axis %d, outside the map's %lld to %lld", site, at, axis, walk.first, walk.last);
  const int taps = 1 << 16 / (map.axes - 2);
  if (walk.tap < 0 || walk.tap >= taps) fault("gave %s the offset %lld, outside 0 to %d", site, walk.tap, taps - 1);
  return walk;
}

// Fill `box` as shared memory will be from the copy's destination on.
void gather(Site site, const TensorMap &map, const TensorCopy &copy, unsigned bytes, unsigned char *box) {
  Walk walks[MAX_AXES];
  for (int axis = 1; axis < map.axes; ++axis) walks[axis] = walk_along(site, map, copy, axis);
  const unsigned line_bytes = 2 * map.box[0];
  memset(box, 0, bytes);
  for (unsigned line = 0; line < bytes; line += line_bytes) {
    long long source = map.address;
    bool inside = true;
    for (int axis = 1; axis < map.axes; ++axis) {
      const long long at = walks[axis].at + walks[axis].tap;
      inside &= 0 <= at && at < map.shape[axis];
      if (inside) source += at * map.strides[axis];
    }
    for (unsigned chunk = 0; inside && chunk < line_bytes; chunk += 16) {
      const long long first = copy.corner[0] + static_cast<long long>(chunk / 2), left = map.shape[0] - first;
      if (first < 0 || left <= 0) continue;
      unsigned char *to = box + (swizzled(copy.to + line + chunk, line_bytes) - copy.to);
      memcpy(to, reinterpret_cast<const void *>(source + 2 * first), left < 8 ? 2 * left : 16);
    }
    for (Walk *walk = walks + 1; walk < walks + map.axes && (walk->at += walk->step) > walk->last; ++walk)
      walk->at = walk->first;
  }
}

}  // namespace

void prefetch_map(Site site, Address map) { map_at(site, map); }

void start_copy(Site site, const TensorCopy &copy) {
  take_role();
  const TensorMap &map = map_at(site, copy.map);
  if (map.axes != copy.axes || map.windows != (copy.tap != nullptr))
    fault("gave %s a map of %lld axes, for %s", site, map.axes, map.windows ? "im2col" : "tiles");
  if (copy.corner[0] % 8)
    fault("gave %s a misaligned first coordinate, %d, where it takes a multiple of 16 bytes", site, copy.corner[0]);
  long long bytes = 2;
  for (int axis = 0; axis < (map.windows ? 2 : map.axes); ++axis) bytes *= map.box[axis];
  if (bytes > launch.shared_bytes) fault("gave %s a box of %lld bytes, more than its shared memory", site, bytes);

  static unsigned char box[MAX_SHARED];
  const Shared to = cluster_shared(site, copy.to, bytes, 128);
  gather(site, map, copy, bytes, box);
  if (!copy.ranks) return deliver(site, to, box, bytes, copy.barrier);
  if (!*copy.ranks) fault("gave %s an empty mask", site);
  for (unsigned other = 0; other < 16; ++other) {
    if (!(*copy.ranks >> other & 1)) continue;
    unsigned its_box, its_barrier;
    map_to_rank(site, its_box, copy.to, other);
    map_to_rank(site, its_barrier, copy.barrier, other);
    deliver(site, cluster_shared(site, its_box, bytes, 128), box, bytes, its_barrier);
  }
}

}  // namespace trivet::ptx
