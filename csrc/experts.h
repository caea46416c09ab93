// Routes tokens to experts, and adds up what those give.
//
// A token's route is a row of floats: its experts' indices in rising order, then their weights.
#pragma once

#include "batch.h"

namespace elinvar {

// The largest logits win, and ties go to the lower index. Weights are the softmax over all experts,
// or with `normalized` over the chosen ones.
void route_tokens(Device& device, const Rows& logits, bool normalized, Rows& routes);

// The expert of one row of a slot that has a row for each of a token's experts.
int routed_expert(const Rows& routes, int row, int experts);

void mix_experts(Device& device, const Rows& results, const Rows& routes, const Rows* residual, Rows& out);

}  // namespace elinvar
