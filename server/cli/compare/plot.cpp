#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "server/analysis/estimate/estimate.h"
#include "server/cli/compare/formats.h"
#include "server/cli/output/escape.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

constexpr double kPlotLeft = 80;
constexpr double kPlotRight = 640;
constexpr double kPlotTop = 50;
constexpr double kPlotBottom = 450;
constexpr double kGibibyte = 1 << 30;
/// So many of the best runs are numbered, and named beside the plot.
constexpr std::size_t kNamedRuns = 20;

/// From 0 to a round number, along a stretch of the picture.
class Scale {
 public:
  Scale(double highest, double from, double to) : from_(from), to_(to) {
    const double least = std::max(highest, 1e-9) / 8;
    const double power = std::pow(10, std::floor(std::log10(least)));
    tick_ = power * (least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
    ticks_ = static_cast<int>(highest / tick_) + 1;
  }

  [[nodiscard]] double operator()(double value) const {
    return from_ + ((to_ - from_) * value / (ticks_ * tick_));
  }
  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (int index = 0; index <= ticks_; ++index) values.push_back(index * tick_);
    return values;
  }

 private:
  double from_, to_;
  double tick_ = 1;
  int ticks_ = 1;
};

std::string svg_text(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)"
                     "\n",
                     x, y, anchor, escape_markup(printable(text)));
}

std::string svg_line(double x1, double y1, double x2, double y2, std::string_view colour) {
  return fmt::format(R"(<path d="M{:.1f},{:.1f}L{:.1f},{:.1f}" stroke="{}"/>)"
                     "\n",
                     x1, y1, x2, y2, colour);
}

}  // namespace

std::string render_ranking_plot(const std::vector<ComparedRun>& runs, const std::string& gpu) {
  const SpeedUnit unit = speed_unit(runs);
  const auto gibibytes = [](std::int64_t bytes) { return static_cast<double>(bytes) / kGibibyte; };
  const double limit = runs.front().figures ? gibibytes(runs.front().figures->available) : 0;
  double most = limit;
  double fastest = 0;
  for (const ComparedRun& run : runs) {
    if (run.figures) most = std::max(most, gibibytes(run.figures->reserved));
    fastest = std::max(fastest, speed_of(run, unit));
  }
  const Scale x(most, kPlotLeft, kPlotRight);
  const Scale y(fastest, kPlotBottom, kPlotTop);

  std::string body = svg_text(
      kPlotLeft, 26, "start",
      fmt::format("Estimates for {}: {} a second on each GPU, against memory", gpu, spell(unit)));
  body += svg_text((kPlotLeft + kPlotRight) / 2, kPlotBottom + 40, "middle", "reserved, GiB");
  for (const double tick : x.ticks()) {
    body += svg_line(x(tick), kPlotTop, x(tick), kPlotBottom, "#e5e5e5");
    body += svg_text(x(tick), kPlotBottom + 18, "middle", fmt::format("{:g}", tick));
  }
  for (const double tick : y.ticks()) {
    body += svg_line(kPlotLeft, y(tick), kPlotRight, y(tick), "#e5e5e5");
    body += svg_text(kPlotLeft - 8, y(tick) + 4, "end", fmt::format("{:g}", tick));
  }
  if (limit > 0) {
    body += svg_line(x(limit), kPlotTop, x(limit), kPlotBottom, "#c0392b");
    body += svg_text(x(limit) - 4, kPlotBottom - 8, "end", "the GPU is full");
  }
  for (std::size_t index = 0; index < runs.size() && runs[index].figures; ++index) {
    const ComparedRun& run = runs[index];
    const std::string name = spell_combination(run.values, run.world_size);
    const double left = x(gibibytes(run.figures->reserved));
    const double top = y(speed_of(run, unit));
    body += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="5" fill="{}" stroke="{}"><title>{}: {}, {}</title></circle>)"
        "\n",
        left, top, run.fits() ? "#2563eb" : "white", run.fits() ? "white" : "#c0392b",
        escape_markup(printable(name)), spell_rate(speed_of(run, unit)),
        spell_bytes(run.figures->reserved));
    if (index >= kNamedRuns) continue;
    body += svg_text(left, top - 8, "middle", fmt::to_string(index + 1));
    body += svg_text(kPlotRight + 24, kPlotTop + 10 + (20 * static_cast<double>(index)), "start",
                     fmt::format("{}. {}{}", index + 1, name, run.fits() ? "" : " (does not fit)"));
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1100 510" font-family="sans-serif" )"
      R"(font-size="13">)"
      "\n"
      R"(<rect width="100%" height="100%" fill="white"/>)"
      "\n{}</svg>\n",
      body);
}

}  // namespace shardlens::cli
