// Compares llama.cpp's logits on Kukri's devices with those on its own CPU backend:
//   logits [--rpc HOST:PORT]... [--only CASE]... BOUND MODEL...
//
// A token's error is |y - ref| / |ref|, and a case's is that of its worst token. A router's near tie
// may fall either way, so with experts the worst fifth of the tokens do not count. With --rpc, the
// servers are the devices. It builds against the llama.h of any release that the plugin takes.
#include "ggml-cpp.h"
#include "llama-cpp.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <functional>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <unistd.h>
#include <vector>

using Logits = std::vector<std::vector<float>>;

static int splits;

static void check(bool holds, const std::string &otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
}

struct Session {
    llama_model *model;
    llama_context *context;
    Logits logits;
    std::mt19937 random;

    llama_memory_t memory() const { return llama_get_memory(context); }

    // Adds random tokens to each of the first sequences, and keeps the logits of all or the last.
    void append(int count, int sequences = 1, bool keeps_all = true) {
        const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
        llama_batch batch = llama_batch_init(count * sequences, 0, 1);
        for (int sequence = 0; sequence < sequences; sequence++)
            for (int token = 0; token < count; token++) {
                const int at = batch.n_tokens++;
                batch.token[at] = random() % vocabulary;
                batch.pos[at] = llama_memory_seq_pos_max(memory(), sequence) + 1 + token;
                batch.n_seq_id[at] = 1;
                batch.seq_id[at][0] = sequence;
                batch.logits[at] = keeps_all || token + 1 == count;
            }
        check(llama_decode(context, batch) == 0, "llama_decode failed");
        for (int at = 0; at < batch.n_tokens; at++)
            if (const float *row = batch.logits[at] ? llama_get_logits_ith(context, at) : nullptr)
                logits.emplace_back(row, row + vocabulary);
        llama_batch_free(batch);
    }

    // A prompt of several micro-batches, single tokens, and a few at once.
    void converse(int sequences = 1) {
        append(45, sequences, false);
        for (int token = 0; token < 4; token++) append(1, sequences);
        append(5, sequences);
    }
};

// An adapter of rank 8 for the last layer's attention.
static llama_adapter_lora *random_adapter(llama_model *model, const std::string &file) {
    ggml_context *shapes;
    const gguf_context_ptr base(gguf_init_from_file(file.c_str(), {true, &shapes}));
    const std::string name =
        "blk." + std::to_string(llama_model_n_layer(model) - 1) + ".attn_output.weight";
    const int64_t *lens = ggml_get_tensor(shapes, name.c_str())->ne;
    const ggml_context_ptr owner(shapes), memory(ggml_init({1 << 24, nullptr, false}));
    const gguf_context_ptr adapter(gguf_init_empty());
    const char *family = gguf_get_val_str(base.get(), gguf_find_key(base.get(), "general.architecture"));
    gguf_set_val_str(adapter.get(), "general.architecture", family);
    gguf_set_val_str(adapter.get(), "general.type", "adapter");
    gguf_set_val_str(adapter.get(), "adapter.type", "lora");
    std::mt19937 random;
    for (const bool is_first : {true, false}) {
        ggml_tensor *factor = ggml_new_tensor_2d(memory.get(), GGML_TYPE_F32, is_first ? lens[0] : 8,
                                                 is_first ? 8 : lens[1]);
        ggml_set_name(factor, (name + (is_first ? ".lora_a" : ".lora_b")).c_str());
        std::generate_n(static_cast<float *>(factor->data), ggml_nelements(factor),
                        [&] { return std::normal_distribution<float>(0, 0.2)(random); });
        gguf_add_tensor(adapter.get(), factor);
    }
    const auto path = std::filesystem::temp_directory_path() / ("lora-" + std::to_string(getpid()));
    gguf_write_to_file(adapter.get(), path.c_str(), false);
    llama_adapter_lora *loaded = llama_adapter_lora_init(model, path.c_str());
    std::filesystem::remove(path);
    check(loaded, "llama.cpp cannot load the adapter");
    return loaded;
}

struct Case {
    const char *name;
    // Whether all but the embeddings must be on one device.
    bool is_whole;
    std::function<void(llama_model_params &, llama_context_params &)> set_up;
    std::function<void(Session &, const std::string &)> run = [](Session &session, auto &) {
        session.converse();
    };
    // Where values are quantized on the way, the least difference can change a code.
    double coarseness = 1;
};

static void nothing(llama_model_params &, llama_context_params &) {}

static void shift(Session &session, const std::string &) {
    session.converse();
    // Recurrent layers and positions of several coordinates cannot shift.
    if (!llama_memory_can_shift(session.memory()) || llama_model_is_hybrid(session.model)) return;
    llama_memory_seq_rm(session.memory(), 0, 2, 12);
    llama_memory_seq_add(session.memory(), 0, 12, -1, -10);
    session.append(3);
}

static std::vector<Case> cases() {
    const auto quantized = [](auto &, auto &context) { context.type_k = context.type_v = GGML_TYPE_Q8_0; };
    const auto three = [](Session &session, auto &) { session.converse(3); };
    return {
        {"plain", true, nothing},
        {"no-flash", true, [](auto &, auto &context) { context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; }},
        {"shift", true, nothing, shift},
        {"q8_0-cache", true, quantized, shift, 5},
        {"slots", true, [](auto &, auto &context) { context.n_seq_max = 3; }, three},
        {"unified-slots", true, [](auto &, auto &context) { context.n_seq_max = 3, context.kv_unified = true; }, three},
        {"rollback", true, [](auto &, auto &context) { context.n_rs_seq = 3; },
         [](Session &session, auto &) {
             session.converse();
             if (llama_memory_seq_rm(session.memory(), 0, 52, -1)) session.append(4);
         }},
        {"saved-state", true, nothing,
         [](Session &session, auto &) {
             session.converse();
             std::vector<uint8_t> state(llama_state_seq_get_size(session.context, 0));
             llama_state_seq_get_data(session.context, state.data(), state.size(), 0);
             llama_memory_clear(session.memory(), true);
             check(llama_state_seq_set_data(session.context, state.data(), state.size(), 0), "no state");
             session.append(3);
         }},
        {"lora", true, nothing,
         [](Session &session, const std::string &file) {
             llama_adapter_lora *adapter = random_adapter(session.model, file);
             float scale = 0.7;
             llama_set_adapters_lora(session.context, &adapter, 1, &scale);
             session.converse();
         }},
        {"partial", false, [](auto &model, auto &) { model.n_gpu_layers = 2; }},
        {"host-experts", false,
         [](auto &model, auto &) {
             static const llama_model_tensor_buft_override rules[] = {
                 {"_exps", ggml_backend_cpu_buffer_type()}, {}};
             model.tensor_buft_overrides = rules;
         }},
        {"split", false,
         [](auto &model, auto &) {
             static const std::vector<float> shares = [] {
                 std::vector<float> all(llama_max_devices());
                 all[0] = 1, all[1] = 2;
                 return all;
             }();
             model.split_mode = LLAMA_SPLIT_MODE_LAYER, model.tensor_split = shares.data();
         }},
    };
}

// `devices` ends with null.
static Logits run(const Case &test, const std::string &file, std::vector<ggml_backend_dev_t> devices) {
    llama_model_params model_params = llama_model_default_params();
    llama_context_params params = llama_context_default_params();
    model_params.devices = devices.data(), model_params.use_extra_bufts = false;
    model_params.split_mode = devices[0] ? LLAMA_SPLIT_MODE_NONE : LLAMA_SPLIT_MODE_LAYER;
    params.n_ctx = 768, params.n_ubatch = 32, params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    test.set_up(model_params, params);
    const llama_model_ptr model(llama_model_load_from_file(file.c_str(), model_params));
    check(!!model, "llama.cpp cannot load " + file);
    splits = 0;
    const llama_context_ptr context(llama_init_from_model(model.get(), params));
    check(!!context, "llama.cpp made no context");
    Session session{model.get(), context.get(), {}, {}};
    test.run(session, file);
    return session.logits;
}

static double error(const Logits &actual, const Logits &expected, const std::string &file) {
    check(actual.size() == expected.size(), "the two runs differ in length");
    std::vector<double> errors;
    for (size_t token = 0; token < actual.size(); token++) {
        double differences = 0, squares = 0;
        for (size_t at = 0; at < actual[token].size(); at++) {
            differences += std::pow(actual[token][at] - expected[token][at], 2);
            squares += std::pow(expected[token][at], 2);
        }
        if (!std::isfinite(differences)) return INFINITY;
        errors.push_back(std::sqrt(differences / squares));
    }
    std::sort(errors.rbegin(), errors.rend());
    const gguf_context_ptr header(gguf_init_from_file(file.c_str(), {true, nullptr}));
    return errors.at(gguf_find_tensor(header.get(), "blk.0.ffn_gate_inp.weight") < 0 ? 0 : errors.size() / 5);
}

static void listen(ggml_log_level level, const char *text, void *) {
    if (const char *count = std::strstr(text, "splits = ")) splits = std::max(splits, std::atoi(count + 9));
    if (level == GGML_LOG_LEVEL_ERROR || getenv("VERBOSE")) std::fputs(text, stderr);
}

static ggml_backend_reg_t registry(const char *name) {
    ggml_backend_reg_t found = ggml_backend_reg_by_name(name);
    check(found, std::string("ggml has not loaded ") + name);
    return found;
}

int main(int, char **argv) try {
    llama_log_set(listen, nullptr);
    ggml_backend_load_all();
    std::vector<ggml_backend_dev_t> devices;
    std::set<std::string> only;
    for (argv++; argv[0] && argv[1] && argv[0][0] == '-'; argv += 2) {
        if (std::string(argv[0]) == "--only") {
            only.insert(argv[1]);
            continue;
        }
        const auto connect = reinterpret_cast<ggml_backend_reg_t (*)(const char *)>(
            ggml_backend_reg_get_proc_address(registry("RPC"), "ggml_backend_rpc_add_server"));
        ggml_backend_reg_t server = connect(argv[1]);
        check(server, std::string("no server answers at ") + argv[1]);
        devices.push_back(ggml_backend_reg_dev_get(server, 0));
    }
    check(argv[0] && argv[1], "give a bound and at least one model");
    if (devices.empty())
        for (size_t index = 0; index < ggml_backend_reg_dev_count(registry("KUKRI")); index++)
            devices.push_back(ggml_backend_reg_dev_get(registry("KUKRI"), index));
    devices.push_back(nullptr);

    const double bound = std::stod(*argv++);
    int failures = 0;
    for (; *argv; argv++)
        for (const Case &test : cases()) {
            if (!only.empty() && !only.count(test.name)) continue;
            std::printf("%-28s %-14s", std::filesystem::path(*argv).filename().c_str(), test.name);
            if (test.name == std::string("split") && !devices[1]) {
                std::puts("skipped: it needs two devices");
                continue;
            }
            const Logits expected = run(test, *argv, {nullptr});
            const double own = error(run(test, *argv, devices), expected, *argv);
            const bool passes = own <= bound * test.coarseness && splits >= 2 && (splits == 2 || !test.is_whole);
            std::printf("error %.1e, %2d splits%s\n", own, splits, passes ? "" : ": FAILED");
            std::fflush(stdout);
            failures += !passes;
        }
    return failures > 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
