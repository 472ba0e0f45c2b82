#include "common/base/flags.h"

#include <CLI/CLI.hpp>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "common/version.h"

namespace shardkeep {
namespace {

CLI::Option* Describe(const CLI::App& app, CLI::Option* option, const Flags::Flag& flag) {
  if (!flag.env.empty()) {
    option->envname(flag.env);
  } else if (!option->get_lnames().empty()) {
    const std::string command = app.get_parent() == nullptr ? "" : app.get_name() + "_";
    const std::string name = absl::StrCat("SHARDKEEP_", command, option->get_lnames().front());
    option->envname(absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}})));
  }
  return flag.required ? option->required() : option;
}

}  // namespace

Flags::Flags(const std::string& program, const std::string& description)
    : app_(std::make_shared<CLI::App>(description, program)) {
  app_->set_version_flag("--version", kVersion);
}

Flags Flags::AddSubcommand(const std::string& name, const std::string& description) {
  app_->require_subcommand(1);
  return Flags(std::shared_ptr<CLI::App>(app_, app_->add_subcommand(name, description)));
}

void Flags::Add(const Flag& flag, std::string& value, const std::vector<std::string>& choices) {
  CLI::Option* option = Describe(*app_, app_->add_option(flag.names, value, flag.help), flag);
  option->capture_default_str();
  if (!choices.empty()) option->check(CLI::IsMember(choices));
}

template <typename Number>
void Flags::Add(const Flag& flag, Number& value, Number low, Number high) {
  CLI::Option* option = Describe(*app_, app_->add_option(flag.names, value, flag.help), flag);
  option->check(CLI::Range(low, high).description(""));
  // NaN passes the range check, since every comparison with it is false.
  option->check([](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? "must be a number" : "";
  });
  if (!flag.required && value >= low) option->capture_default_str();
}

template void Flags::Add(const Flag&, int&, int, int);
template void Flags::Add(const Flag&, int64_t&, int64_t, int64_t);
template void Flags::Add(const Flag&, double&, double, double);

void Flags::AddSwitch(const Flag& flag, bool& value) {
  Describe(*app_, app_->add_flag(flag.names, value, flag.help), flag);
}

void Flags::AddCommand(const Flag& flag, std::vector<std::string>& words) {
  // As a positional, CLI11 would go on reading flags after it, and split a word such as "[1,2]".
  app_->prefix_command();
  app_->footer(flag.names + ": " + flag.help);
  app_->final_callback([app = app_.get(), flag, &words] {
    words = app->remaining();
    if (words.empty()) throw CLI::RequiredError(flag.names);
    if (words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
  });
}

std::optional<int> Flags::Parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app_->exit(error) == 0 ? 0 : 2;
  }
  return std::nullopt;
}

absl::Status Flags::Parse(std::vector<std::string> words) {
  try {
    std::reverse(words.begin(), words.end());  // CLI11 takes them in reverse order.
    app_->parse(words);
  } catch (const CLI::ParseError& error) {
    return Invalid(error.what(), ". Check the SHARDKEEP_ variable of that name.");
  }
  return absl::OkStatus();
}

bool Flags::chosen() const { return app_->parsed(); }

}  // namespace shardkeep
