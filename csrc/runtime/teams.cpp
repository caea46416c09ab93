#include "runtime/teams.h"

#include <algorithm>

#include "runtime/checks.h"

namespace elinvar {

Teams::Teams(const std::vector<int>& sizes) : firsts_{0} {
  require(!sizes.empty(), "threads must be from 1 to 1024");
  for (const int size : sizes) {
    require(size >= 1 && size <= 1024 - threads(), "threads must be from 1 to 1024");
    firsts_.push_back(threads() + size);
  }

  // A stripe for each thread. Each team's are spaced evenly through the cycle.
  std::vector<std::pair<double, int>> places;
  for (int team = 0; team < count(); ++team) {
    for (int member = 0; member < size(team); ++member)
      places.emplace_back((member + 0.5) / size(team), team);
  }
  std::sort(places.begin(), places.end());
  for (const auto& [place, team] : places) stripes_.push_back(team);
}

}  // namespace elinvar
