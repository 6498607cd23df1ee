// The chunk scan, backward. With the state before each chunk (S) and the gradient of that after it
// (dS) at hand, chunks are independent. A block takes one chunk through several heads of a group,
// so that their dB and dC add up in its registers.
//
// Everything is linear in the tiles of the state, so each team of E::kThreads takes one of those.
// With L the decay from token s to token t, in rows s and columns t:
//
//   K  = (x dy^T) * L * step        dB += K C + (x dS) * step * decay to the end
//   M  = (B C^T) * L                dC += K^T B + (dy S) * decay from the start
//   dx = (M dy + (B dS^T) * decay to the end) * step
//
// The gradient of a token's decay is the sum of the paths that pass it; steps.h adds those up.
#pragma once

#include "emit.h"
#include "fragments.h"
#include "kept.h"

namespace am::ssd {

template <class E>
class Backward {
 public:
  AM_DEVICE Backward(const SsdBackwardParams& p, u32 block)
      : p(p), layout(p.layout), slice(divide(block, p.slices)), turn(divide(slice.quotient, p.turns)),
        row{p.layout, i32(turn.quotient)}, first_head(p.first_head + slice.remainder * p.slice_heads),
        group(divide(first_head, p.layout.group_heads)), team(uniform(u32(thread_index()) / E::kThreads)) {}

  AM_DEVICE void run() {
    const i32 strips = p.slice_heads * p.p_tiles.value, ahead = p.stages - 1;
    if (p.dd.present()) clear_skip_sums();
    AM_NO_UNROLL for (i32 k = turn.remainder; k < row.count; k += p.turns.value) {
      const Chunk chunk = row[k];
      Totals totals;
      // With two stages, round `i` loads the strip after the one that it works on.
      AM_NO_UNROLL for (i32 i = -ahead; i < strips; ++i) {
        await_copies<0>();
        E::publish();
        barrier();
        if (i + ahead < strips) load(chunk, i + ahead, (i + ahead) & ahead);
        if (i < 0) continue;
        if (ahead == 0) await_copies<0>(), E::publish(), barrier();
        work(chunk, i, i & ahead, totals);
      }
      finish(chunk, totals);
    }
  }

 private:
  using Tile = typename E::Tile;
  using WideTile = typename E::WideTile;
  static constexpr int kWaves = E::kThreads / kWave;

  // Sums over the heads.
  struct Totals {
    Sums<E> db, dc, k;
  };

  // What a team's waves have found for each token, before they are added up.
  struct Notes {
    Findings rows[E::kSize];
    float columns[kWaves][E::kSize];
    float through_chunk[4];
  };

  // Shared memory: each team's B and C; each stage's x, dy, and each team's S and dS; then scalars.
  AM_DEVICE Tile* coefficients() const { return shared_memory<Tile>() + 2 * team; }
  AM_DEVICE Tile* tokens(i32 stage) const { return shared_memory<Tile>() + 2 * p.teams + stage * (2 + 2 * p.teams); }
  AM_DEVICE Tile* kept(i32 stage, i32 of) const { return tokens(stage) + 2 + 2 * of; }
  AM_DEVICE Step* steps(i32 stage) const { return reinterpret_cast<Step*>(tokens(p.stages)) + stage * E::kSize; }
  AM_DEVICE Notes* notes() const { return reinterpret_cast<Notes*>(steps(p.stages)); }
  // A team's results leave through the place of its states.
  AM_DEVICE WideTile& results(i32 stage, i32 of) const { return *reinterpret_cast<WideTile*>(kept(stage, of)); }
  AM_DEVICE i32 n_tile() const { return p.first_n_tile + team; }

  AM_DEVICE void load(const Chunk& chunk, i32 strip, i32 stage) const {
    const Division head = divide(strip, p.p_tiles);
    // Tiles 0 and 1 are x and dy, which the teams share out. 2 and 3 are B and C.
    AM_NO_UNROLL for (i32 i = team; i < (strip == 0 ? 4 : 2); i = i < 2 ? min(i + p.teams, 2) : i + 1) {
      const auto source = [&](int) {
        return Source(p.tokens[i], row.index, i < 2 ? first_head + head.quotient : group.quotient,
                      (i < 2 ? head.remainder : n_tile()) * E::kSize, i < 2 ? layout.headdim : layout.dstate);
      };
      load_tiles<E, 1>(layout, chunk, [&](int) { return i < 2 ? tokens(stage) + i : coefficients() + (i - 2); }, source);
    }
    const i32 kept_strip = slice.remainder * p.slice_heads * p.p_tiles.value + strip;
    AM_UNROLL for (int after = 0; after < 2; ++after) {
      const bool exists = after ? has_after(p.kept, layout, chunk) : has_before(p.kept, chunk);
      const u8* from = kept_tile(p.kept, after, chunk, kept_strip, n_tile());
      u8* to = reinterpret_cast<u8*>(kept(stage, team) + after);
      each_run_of_strip<E>([&](int at) { copy_async(to + at, from + at, exists, layout.steps.data); });
    }
    load_steps<E>(steps(stage), row.steps(first_head + head.quotient), chunk);
    commit_copies();
  }

  AM_DEVICE void work(const Chunk& chunk, i32 strip, i32 stage, Totals& totals) const {
    const Tile &x = tokens(stage)[0], &dy = tokens(stage)[1], &b = coefficients()[0], &c = coefficients()[1];
    const Tile &before = kept(stage, team)[0], &after = kept(stage, team)[1];
    const Step* const step = steps(stage);
    Findings found[E::kRows] = {};

    Sums<E> first, second;
    first.template set_products<false>(&dy, &before);
    second.template set_products<false>(&x, &after);
    const float through_chunk = inner_product(before, after) * exp2_fast(step[E::kSize - 1].log);
    E::template await<0>();
    first.receive(), second.receive();
    float dots[E::kRows];
    add_scaled(totals.dc, first, c, dots, [&](i32 t) { return exp2_fast(step[t].log); });
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) found[r].to_earlier = dots[r] * exp2_fast(step[E::row(r)].log);
    first.template set_products<true>(&x, &dy);
    add_scaled(totals.db, second, b, dots, [&](i32 s) { return step[s].size * step[s].tail; });
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) found[r].through_end = dots[r] * step[E::row(r)].tail;
    second.template set_products<true>(&b, &c);
    E::template await<0>();
    first.receive(), second.receive();
    const auto mixing = within_chunk(first, second, step, totals.k, found);

    Sums<E> dx;
    dx.template set_products<true>(&b, &after);
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      const Findings sums = {E::row_sum(found[r].to_earlier), E::row_sum(found[r].through_end), E::row_sum(found[r].within), E::row_sum(found[r].skip)};
      if (E::column(0) == 0) notes()[team].rows[E::row(r)] = sums;
    }
    if (thread_index() % kWave == 0) notes()[team].through_chunk[E::first_row() / 16] = through_chunk;
    E::template await<0>();
    dx.receive();
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) dx[i] *= step[E::row(E::slot(i))].tail;
    dx.template add_product<false>(mixing, dy);
    E::template await<0>();
    dx.receive();
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) dx[i] *= step[E::row(E::slot(i))].size;
    typename E::WideOperand wide;
    wide.set(dx.value);
    barrier();
    wide.write(results(stage, team));
    barrier();
    report(chunk, strip, stage);
  }

  // The sum over the wave's rows of a * b.
  static AM_DEVICE float inner_product(const Tile& a, const Tile& b) {
    typename E::Operand left, right;
    left.read(a), right.read(b);
    float sums[4] = {};
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) sums[i % 4] = fma(left[i], right[i], sums[i % 4]);
    return wave_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  // total += product * weight(row). `dots` gets the lane's share of each row of product * tile.
  template <class Weight>
  static AM_DEVICE void add_scaled(Sums<E>& total, const Sums<E>& product, const Tile& tile, float* dots, Weight weight) {
    typename E::Operand other;
    other.read(tile);
    float weights[E::kRows];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) weights[r] = weight(E::row(r)), dots[r] = 0.0f;
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) {
      total[i] = fma(product[i], weights[E::slot(i)], total[i]);
      dots[E::slot(i)] = fma(product[i], other[i], dots[E::slot(i)]);
    }
  }

  // The paths from s to t inside the chunk. Returns M. A path counts for the tokens in (s, t], so
  // it is added at t and taken off at s; those on the diagonal would only add rounding.
  AM_DEVICE typename E::Operand within_chunk(const Sums<E>& x_dy, Sums<E>& scores, const Step* step, Sums<E>& k, Findings* found) const {
    float columns[E::kColumns] = {}, leaving[E::kRows] = {}, diagonal[E::kRows] = {};
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) {
      const int r = E::slot(i);
      const i32 s = E::row(r), t = E::column(i);
      const float decay = exp2_fast(s <= t ? log_between<E::kFine>(step[s], step[t]) : kNever);
      k[i] = fma(x_dy[i] * step[s].size, decay, k[i]);
      scores[i] *= decay;
      const float path = s < t ? x_dy[i] * scores[i] : 0.0f;
      leaving[r] += path;
      columns[E::column_slot(i)] = fma(path, step[s].size, columns[E::column_slot(i)]);
      if (s == t) found[r].skip = x_dy[i], diagonal[r] = scores[i];
    }
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      found[r].within = fma(found[r].skip, diagonal[r], leaving[r]);
      found[r].to_earlier -= leaving[r] * step[E::row(r)].size;
    }
    fold<E::kRowLanesFrom, E::kColumns>(columns, 0);
    typename E::Operand mixing;
    mixing.set(scores.value);
    return mixing;
  }

  // Sums columns over the wave's rows. Partners swap halves while they have more than one.
  template <int MASK, int COUNT>
  AM_DEVICE void fold(float* values, i32 first) const {
    if constexpr (MASK >= E::kRowLanesTo) {
      AM_UNROLL for (int i = 0; i < COUNT; ++i) notes()[team].columns[E::first_row() / 16][E::slot_column(first + i)] = values[i];
    } else if constexpr (COUNT == 1) {
      values[0] += shuffle_xor<MASK>(values[0]);
      fold<2 * MASK, 1>(values, first);
    } else {
      const bool upper = thread_index() & MASK;
      AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
        const float low = values[i], high = values[i + COUNT / 2];
        values[i] = (upper ? high : low) + shuffle_xor<MASK>(upper ? low : high);
      }
      fold<2 * MASK, COUNT / 2>(values, first + (upper ? COUNT / 2 : 0));
    }
  }

  // Adds up the teams' results for one strip, and stores them.
  AM_DEVICE void report(const Chunk& chunk, i32 strip, i32 stage) const {
    const Division place = divide(strip, p.p_tiles);
    const i32 head = first_head + place.quotient, feature = place.remainder * E::kSize, t = afresh(thread_index());
    if (t < chunk.used()) {
      Findings sum = {};
      AM_NO_UNROLL for (i32 of = 0; of < p.teams; ++of) {
        const Notes& from = notes()[of];
        sum.add(from.rows[t]);
        AM_UNROLL for (int wave = 0; wave < kWaves; ++wave) {
          sum.to_earlier += from.columns[wave][t] + (t == chunk.length() - 1 ? from.through_chunk[wave] : 0.0f);
        }
      }
      sum.skip = p.emit.is_first ? notes()[0].rows[t].skip : 0.0f;
      Findings& to = p.findings.as<Findings>()[p.findings.offset(place.remainder, row.index, head) / 4 + chunk.start + t];
      if (!p.emit.is_first) sum.add(to);
      to = sum;
    }
    if (p.dd.present()) add_skip_sums(chunk, head, feature, stage);
    emit<E>(p.emit, layout, row.index, chunk, head, feature, p.teams * E::kThreads, tokens(stage)[1], [&](float* values, i32 s, i32 column) {
      results(stage, 0).get_eight(s, column, values);
      if (p.teams == 1) return;
      float more[8];
      results(stage, 1).get_eight(s, column, more);
      AM_UNROLL for (int i = 0; i < 8; ++i) values[i] += more[i];
    });
  }

  // For a D with a value for each feature. A thread has eight of them, for one token in eight.
  AM_DEVICE float* skip_sums(i32 head, i32 feature) const {
    constexpr u32 kRuns = E::kSize / 8;
    const u32 thread = afresh(thread_index());
    return p.dd.as<float>() + p.dd.offset(slice.quotient, thread / kRuns, head) + feature + thread % kRuns * 8;
  }

  template <class Visit>
  AM_DEVICE void each_skip_feature(i32 feature, Visit visit) const {
    const i32 count = thread_index() < E::kSize ? layout.headdim - feature - thread_index() % (E::kSize / 8) * 8 : 0;
    AM_UNROLL for (int i = 0; i < 8; ++i) {
      if (i < count) visit(i);
    }
  }

  AM_DEVICE void clear_skip_sums() const {
    AM_NO_UNROLL for (i32 head = first_head; head < first_head + p.slice_heads; ++head) {
      AM_NO_UNROLL for (i32 feature = 0; feature < layout.headdim; feature += E::kSize) {
        float* const to = skip_sums(head, feature);
        each_skip_feature(feature, [&](int i) { to[i] = 0.0f; });
      }
    }
  }

  AM_DEVICE void add_skip_sums(const Chunk& chunk, i32 head, i32 feature, i32 stage) const {
    constexpr u32 kRuns = E::kSize / 8;
    const u32 thread = afresh(thread_index());
    if (thread >= E::kSize) return;
    float sums[8] = {};
    AM_NO_UNROLL for (i32 t = thread / kRuns; t < chunk.used(); t += 8) {
      float x[8], dy[8];
      tokens(stage)[0].get_eight(t, thread % kRuns * 8, x);
      tokens(stage)[1].get_eight(t, thread % kRuns * 8, dy);
      AM_UNROLL for (int i = 0; i < 8; ++i) sums[i] = fma(x[i], dy[i], sums[i]);
    }
    float* const to = skip_sums(head, feature);
    each_skip_feature(feature, [&](int i) { to[i] += sums[i]; });
  }

  // K is the same in every head's product with B and C, so those are taken once, of its sum.
  AM_DEVICE void finish(const Chunk& chunk, Totals& totals) const {
    typename E::WideOperand k;
    k.set(totals.k.value);
    barrier();
    k.write(results(0, team));
    totals.db.template add_product<false>(k, coefficients()[1]);
    E::template await<0>();
    barrier();
    k.template read<true>(results(0, team));
    totals.dc.template add_product<false>(k, coefficients()[0]);
    E::template await<0>();
    totals.db.receive(), totals.dc.receive();
    const i32 n = n_tile() * E::kSize, part = group.remainder / p.slice_heads;
    const Patch patch = {p.db.offset(i64(part) * p.batch + row.index, group.quotient, chunk.start, n), chunk.length(), layout.dstate - n};
    store_sums(p.db, patch, totals.db);
    store_sums(p.dc, patch, totals.dc);
  }

  const SsdBackwardParams& p;
  const SsdLayout& layout;
  const Division slice, turn;
  const Row row;
  const i32 first_head;
  const Division group;
  const i32 team;
};

template <class E>
AM_DEVICE void backward(const SsdBackwardParams& p, u32 block) { Backward<E>(p, block).run(); }

}  // namespace am::ssd
