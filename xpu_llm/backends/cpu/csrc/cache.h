// How the KV cache lies in memory, and how its elements are read and written.
//
// A cache is [keys, values][head][tile of 16 slots]. A key tile is [dimension][slot] and a value
// tile is [slot][dimension], so that neither product of attention sums across lanes. With
// integers, each head's tiles are followed by a bfloat16 scale for each slot.
// 16-bit integers are multiplied in pairs: [two dimensions][slot][2] and [two slots][dimension][2].
// Where keys serve as values there is one plane, of value tiles without pairs.
#pragma once

#include <cmath>

#include "layout.h"

namespace xl {

constexpr int kTileSlots = 16;

struct Scaled { int8_t code; };
struct Short { int16_t code; };
template <int ExponentBits>
struct Float8 { uint8_t bits; };

template <typename Element>
constexpr bool kHasScales = std::is_same_v<Element, Scaled> || std::is_same_v<Element, Short>;

// A vector of 16-bit integers has this length, so that the product of two fits in 32 bits.
constexpr float kShortLength = 32000;

XL_INLINE float length_of(const float* vector, int64_t size) {
    Floats squares{};
    for (int64_t i = 0; i < size; i += kLanes) {
        const Floats some = load(vector + i, size - i);
        squares = fma(some, some, squares);
    }
    return std::sqrt(sum_lanes(squares));
}

// What `load` gives must be multiplied by this. Attention does that once per query, not per element.
template <typename Element>
constexpr float kLoadFactor = std::is_same_v<Element, Float8<4>> ? 256.0f : 1.0f;

XL_INLINE Floats load(const Scaled* source) { return to_floats(load_bytes(source)); }

XL_INLINE Floats load(const Short* source) { return to_floats((Ints)(load_widened(source) << 16) >> 16); }
XL_INLINE void store(Short* target, Floats value) { store(&target->code, round_to_ints(value)); }

// As the float16 with the same sign, exponent field and mantissa.
template <int ExponentBits>
XL_INLINE Floats load(const Float8<ExponentBits>* source) {
    const Shorts bytes = load_bytes_as_shorts(source);
    Half halves[kLanes];
    write(halves, ExponentBits == 5 ? bytes << 8 : (bytes << 7) & 0xBF80);
    return load(halves);
}

XL_INLINE Floats clamp(Floats value, float most) {
    return value > most ? splat(most) : value < -most ? splat(-most) : value;
}

XL_INLINE void store(Scaled* target, Floats value) { store(&target->code, round_to_ints(clamp(value, 127))); }

// To the nearest, ties to even. What is too large becomes the largest.
template <int ExponentBits>
XL_INLINE void store(Float8<ExponentBits>* target, Floats value) {
    constexpr int kBias = (1 << (ExponentBits - 1)) - 1, kDropped = 16 + ExponentBits;
    constexpr float kLeastNormal = 1.0f / (1 << (kBias - 1));
    constexpr float kRounder = kLeastNormal * (1 << kDropped);  // its last place is the subnormals' spacing
    const Ints bits = (Ints)clamp(value, ExponentBits == 4 ? 448 : 57344) & 0x7FFFFFFF;
    const Floats size = (Floats)bits;
    const Ints subnormal = (Ints)(size + kRounder) - (Ints)splat(kRounder);
    const Ints normal = (bits - ((127 - kBias) << 23) + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
    const Ints magnitude = size < kLeastNormal ? subnormal : size == size ? normal : splat(0x7F);
    store(reinterpret_cast<int8_t*>(target), magnitude | ((Ints)value >> 31 & -128));
}

template <typename Body>
void with_cache_type(Encoding encoding, Body&& body) {
    switch (encoding) {
        case Encoding::kInteger: return body(Scaled{});
        case Encoding::kShorts: return body(Short{});
        case Encoding::kFloat8E4M3: return body(Float8<4>{});
        case Encoding::kFloat8E5M2: return body(Float8<5>{});
        default: with_float_type(encoding, body);
    }
}

template <typename Element>
struct CacheView {
    explicit CacheView(const Cache& cache)
        : head_dim(cache.head_dim),
          slots(cache.slots),
          head_stride(slots * (head_dim + kHasScales<Element> * sizeof(BFloat) / sizeof(Element))),
          keys(static_cast<Element*>(cache.data)),
          values(keys + (cache.planes - 1) * cache.heads * head_stride) {}

    bool is_latent() const { return keys == values; }

    int64_t together() const { return std::is_same_v<Element, Short> && !is_latent() ? 2 : 1; }

    // Where a vector begins, and how far from there a dimension lies.
    Element* key(int64_t head, int64_t slot) const {
        const int64_t lane = slot % kTileSlots;
        return keys + head * head_stride + (slot - lane) * head_dim + lane * together();
    }
    Element* value(int64_t head, int64_t slot) const {
        const int64_t second = slot & (together() - 1);
        return values + head * head_stride + (slot - second) * head_dim + second;
    }
    int64_t in_key(int64_t dimension) const {
        return dimension * kTileSlots - (dimension & (together() - 1)) * (kTileSlots - 1);
    }
    BFloat* key_scale(int64_t head, int64_t slot) const { return reinterpret_cast<BFloat*>(key(head, slots)) + slot; }
    BFloat* value_scale(int64_t head, int64_t slot) const { return reinterpret_cast<BFloat*>(value(head, slots)) + slot; }

    void put(int64_t head, int64_t slot, const float* new_key, const float* new_value) const {
        const float key_unit = unit(new_key, key_scale(head, slot));
        const float value_unit = unit(new_value, value_scale(head, slot));
        Element *key_target = key(head, slot), *value_target = value(head, slot);
        for (int64_t i = 0; i < head_dim; i += kLanes) {
            const int64_t count = std::min<int64_t>(kLanes, head_dim - i);
            Element lanes[kLanes];
            store(lanes, in_units(load(new_key + i, count), key_unit));
            if (together() == 2) {
                for (int lane = 0; lane < count; lane += 2) {
                    write(key_target + (i + lane) * kTileSlots, read<int32_t>(lanes + lane));
                }
            } else {
                for (int lane = 0; !is_latent() && lane < count; ++lane) key_target[(i + lane) * kTileSlots] = lanes[lane];
            }
            const bool is_one_run = together() == 1 && count == kLanes;
            store(is_one_run ? value_target + i : lanes, in_units(load(new_value + i, count), value_unit));
            for (int lane = 0; !is_one_run && lane < count; ++lane) value_target[(i + lane) * together()] = lanes[lane];
        }
    }

    void copy_slots(int64_t head, int64_t slot, const CacheView& source, int64_t source_head, int64_t source_slot,
                    int64_t count) const {
        if constexpr (kHasScales<Element>) {
            std::copy_n(source.key_scale(source_head, source_slot), count, key_scale(head, slot));
            std::copy_n(source.value_scale(source_head, source_slot), count, value_scale(head, slot));
        }
        // Whole tiles are one run of memory. Otherwise a key shares its tile with other blocks' keys.
        if (is_latent() || (slot | source_slot | count) % kTileSlots == 0) {
            std::copy_n(source.value(source_head, source_slot), count * head_dim, value(head, slot));
            if (!is_latent()) std::copy_n(source.key(source_head, source_slot), count * head_dim, key(head, slot));
            return;
        }
        for (int64_t at = 0; at < count; ++at) {
            const Element* from = source.key(source_head, source_slot + at);
            Element* to = key(head, slot + at);
            for (int64_t i = 0; i < head_dim; ++i) to[in_key(i)] = from[in_key(i)];
            from = source.value(source_head, source_slot + at), to = value(head, slot + at);
            for (int64_t i = 0; i < head_dim * together(); i += together()) to[i] = from[i];
        }
    }

    int64_t head_dim;
    int64_t slots;
    int64_t head_stride;
    Element* keys;
    Element* values;

private:
    // Chooses and stores a vector's scale, if it has one.
    float unit(const float* vector, BFloat* scale) const {
        if constexpr (!kHasScales<Element>) return 1;
        if constexpr (std::is_same_v<Element, Short>) {
            store(scale, splat(length_of(vector, head_dim) / kShortLength), 1);
        } else {
            Ints magnitudes{};  // compared as integers, so that a NaN wins and reaches the result through the scale
            for (int64_t i = 0; i < head_dim; i += kLanes) {
                magnitudes = larger(magnitudes, (Ints)load(vector + i, head_dim - i) & 0x7FFFFFFF);
            }
            store(scale, (Floats)splat(max_lanes(magnitudes)) / 127.0f, 1);
        }
        return std::max(load(scale, 1)[0], 1e-30f);
    }

    static XL_INLINE Floats in_units(Floats vector, float unit) { return kHasScales<Element> ? vector / unit : vector; }
};

}  // namespace xl
