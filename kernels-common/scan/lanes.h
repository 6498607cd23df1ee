// Joins the steps of the lanes that share a channel.
#pragma once

#include "number.h"
#include "walk.h"

namespace am::scan {

// The value of the lane BY time lanes earlier, or later if BY is negative.
template <int BY, int LANES, class Number>
AM_DEVICE Number from_earlier(Number value) {
  return each_part(value, [](float part) {
    if constexpr (BY > 0) {
      return shuffle_up<BY * Lane<LANES>::kApart, Lane<LANES>::kWidth>(part);
    } else {
      return shuffle_down<-BY * Lane<LANES>::kApart, Lane<LANES>::kWidth>(part);
    }
  });
}

template <int BY, int LANES, int DIRECTION, class Number>
AM_DEVICE Number inclusive_scan(i32 time, Number through, Number added) {
  if constexpr (BY >= LANES) {
    return added;
  } else {
    const Number earlier = from_earlier<DIRECTION * BY, LANES>(added);
    added = choose(time >= BY, mad(through, earlier, added), added);
    // Lanes below BY are complete, so it does not matter what they multiply by here.
    if constexpr (2 * BY < LANES)
      through = through * from_earlier<DIRECTION * BY, LANES>(through);
    return inclusive_scan<2 * BY, LANES, DIRECTION>(time, through, added);
  }
}

// A scan over the lanes, each of which turns `x` into `through * x + added`. `carried` enters the
// first lane, which with DIRECTION -1 is the last. Of all ways, this takes the fewest shuffles.
template <int DIRECTION, int LANES, class Number>
struct Relay {
  Number carried, through, added;
  // What enters this lane, after LANES - 1 calls of `pass`.
  Number value = carried;

  AM_DEVICE void pass(i32 time) {
    const Number moved = from_earlier<DIRECTION, LANES>(mad(through, value, added));
    value = choose(time == (DIRECTION > 0 ? 0 : LANES - 1), carried, moved);
  }
};

// What enters each of four lanes, by shuffles of which none waits for another.
template <class Number>
AM_DEVICE Number entering_of_four(i32 time, Number carried, Number through, Number added) {
  added = choose(time == 0, mad(through, carried, added), added);
  const Number third = from_earlier<3, 4>(added);
  Number second = from_earlier<2, 4>(added);
  const Number through_second = from_earlier<2, 4>(through);
  Number first = from_earlier<1, 4>(added);
  const Number through_first = from_earlier<1, 4>(through);
  if (time > 2) second = mad(through_second, third, second);
  if (time > 1) first = mad(through_first, second, first);
  return choose(time == 0, carried, first);
}

// The same for any number of lanes. With DIRECTION -1, `time` counts them from the last.
template <int LANES, int DIRECTION = 1, class Number>
AM_DEVICE Number entering(i32 time, Number carried, Number through, Number added) {
  if constexpr (LANES == 4 && DIRECTION == 1) {
    return entering_of_four(time, carried, through, added);
  } else {
    added = choose(time == 0, mad(through, carried, added), added);
    added = inclusive_scan<1, LANES, DIRECTION>(time, through, added);
    return choose(time == 0, carried, from_earlier<DIRECTION, LANES>(added));
  }
}

template <int LANES, class Number>
AM_DEVICE Number sum_over_time(Number value) {
  return each_part(
      value, [](float part) { return wave_sum<Lane<LANES>::kWidth, Lane<LANES>::kApart>(part); });
}

}  // namespace am::scan
