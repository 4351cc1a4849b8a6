// The type of a launch's extents and indices.
#pragma once

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  template <class T, class = decltype(T::z)> constexpr dim3(T index) : dim3(index.x, index.y, index.z) {}
  template <class T, class = decltype(T::z)> constexpr operator T() const { return {x, y, z}; }  // For uint3.
};
