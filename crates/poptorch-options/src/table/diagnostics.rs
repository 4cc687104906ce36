use super::{COUNT, POSITIVE};
use crate::domain::Domain::{Choice, Flag, List, Map, Set, Text, Word};
use crate::key::Initial::{Auto, Is};
use crate::key::Support::{Needless, Sdk, Setup};

section! { "Diagnostics and files";
    "log_dir": Text, Is("."), Setup,
        "The folder for drawings of the graph.";
    "logDir": Text, Is(""), Needless,
        "Ignored with a warning, as PopTorch means it to be. Set log_dir.";
    "model_name": Text, Auto("inference, evaluation or training"), Setup,
        "The program's name in logs and in the names of dumps.";
    "max_repeat_logs": COUNT, Is("4"), Setup,
        "How often a process logs the same warning about options or cached executables.";
    "dotChecks": Set(&Word(&["Fwd0", "Fwd1", "Bwd0", "PreAlias", "MainLoops", "Final", "ALL"])), Is(""), Setup,
        "The stages of compiling at which the graph is drawn, as DOT files in log_dir.";
    "firstDotOp": COUNT, Is("0"), Setup,
        "The position of the first op that is drawn.";
    "finalDotOp": COUNT, Is("10000"), Setup,
        "The position before which drawing stops.";
    "dotOpNames": Flag, Is("false"), Setup,
        "Shows the ops' names in drawings.";
    "separateCallOpPdfs": Flag, Is("true"), Needless,
        "Draws each outlined subgraph apart. Nothing is outlined.";
    "serializedPoprithmsShiftGraphsDir": Text, Is(""), Setup,
        "A folder for the graph that the scheduler is given, as text.";
    "compilationProgressTotal": POSITIVE, Is("100"), Setup,
        "The total that the progress callback counts up to.";
    "compileEngine": Flag, Is("true"), Setup,
        "If false, compiling writes its dumps and fills the cache, then ends in an error, so that no step runs.";
    "enableEngineCaching": Flag, Auto("true if POPTORCH_CACHE_DIR is set"), Setup,
        "Keeps compiled steps on disk, and reuses them in later sessions.";
    "cachePath": Text, Auto("POPTORCH_CACHE_DIR, else session_cache"), Setup,
        "The folder for those.";
    "saveInitializersToFile": Text, Is(""), Setup,
        "A file, beside an ONNX model that is saved, for its weights.";
    "opxAliasChecking": Flag, Is("false"), Setup,
        "While lowering for an IPU, looks for ops that alias their inputs undeclared.";
    "opxModifyChecking": Flag, Is("false"), Setup,
        "While lowering for an IPU, looks for ops that write to their inputs undeclared.";
    "enableInplaceAmbiguityChecking": Flag, Is("false"), Needless,
        "Refuses in-place ops whose result depends on their order. The graph has no in-place ops.";
    "instrumentWithHardwareCycleCounter": Flag, Is("false"), Setup,
        "Asks for a hardware cycle counter. A device without one refuses; the profile estimates cycles.";
    "hardwareInstrumentations": Set(&Choice(0, &["Outer", "Inner"])), Is("Outer"), Needless,
        "Whether a hardware counter covers the whole run, the body of its loop, or both.";
    "exportPoplarComputationGraph": Flag, Is("false"), Sdk,
        "Dumps Poplar's graph of compute sets.";
    "exportPoplarVertexGraph": Flag, Is("false"), Sdk,
        "Dumps Poplar's graph of vertices.";
    "customCodelets": List(&Text), Is(""), Sdk,
        "Source files of Poplar vertices.";
    "customCodeletCompileFlags": Text, Is(""), Sdk,
        "The flags that they are compiled with.";
    "engineOptions": Map(&Text, &Text), Is(""), Sdk,
        "Flags for Poplar's engine.";
    "reportOptions": Map(&Text, &Text), Is(""), Sdk,
        "Flags for Poplar's reports.";
    "gclOptions": Map(&Text, &Text), Is(""), Sdk,
        "Flags for Poplar's collectives.";
}
