// A rotary embedding between float32 [token, head, part, column] and floatX [token, part, head, column].
// The parts are the query, the key and the value. A thread takes one value.
#include "prelude.cuh"

struct Place {
    i64 token, joined;
    int part, column;
};

DEVICE Place place_of(i64 stored, int heads, int size) {
    i64 token = stored / (3 * heads * size);
    int within = stored - token * 3 * heads * size, head = within / (3 * size), part = within / size % 3;
    return {token, ((token * 3 + part) * heads + head) * size + within % size, part, within % size};
}

// What the value at `own` becomes. `direction` is 1 forward and -1 backward.
template <typename T>
DEVICE float rotated(const T* own, Place place, const int* positions, const float* cosines, const float* sines,
                     int pairs, float direction) {
    if (place.part == 2 || place.column >= 2 * pairs) return to_float(*own);
    i64 angle = (i64)positions[place.token] * pairs + place.column % pairs;
    float partner = place.column < pairs ? -to_float(own[pairs]) : to_float(own[-pairs]);
    return to_float(*own) * cosines[angle] + direction * partner * sines[angle];
}

extern "C" __global__ void centred_rotary(floatX* joined, const float* stored, const floatX* bias,
                                          const int* positions, const float* cosines, const float* sines, i64 count,
                                          int heads, int size, int pairs) {
    i64 at = thread_index();
    if (at >= count) return;
    Place place = place_of(at, heads, size);
    float centre = bias && place.part == 1 ? to_float(bias[at - place.token * 3 * heads * size]) : 0.0f;
    joined[place.joined] = to_floatX(rotated(stored + at, place, positions, cosines, sines, pairs, 1.0f) - centre);
}

extern "C" __global__ void centred_rotary_backward(float* stored, const floatX* joined, const floatX*,
                                                   const int* positions, const float* cosines, const float* sines,
                                                   i64 count, int heads, int size, int pairs) {
    i64 at = thread_index();
    if (at >= count) return;
    Place place = place_of(at, heads, size);
    stored[at] = rotated(joined + place.joined, place, positions, cosines, sines, pairs, -1.0f);
}
