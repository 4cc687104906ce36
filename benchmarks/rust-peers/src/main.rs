//! A worker of `benchmarks/turns.py`: `rust-peers rten|tract MODEL.onnx BATCHES.npy`.

use std::fs::File;
use std::io::{self, BufReader};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use npyz::NpyFile;
use tract_linalg::multithread::{Executor, set_default_executor};
use tract_onnx::prelude::*;

const CHECKED_STEPS: usize = 5;
const TURN: Duration = Duration::from_millis(250);

/// Runs the model on the batch with this number.
type Step = Box<dyn Fn(usize) -> Result<Vec<f32>>>;

/// Batches of one shape, one after another.
enum Batches {
    Floats(Vec<f32>),
    Tokens(Vec<i64>),
}

fn main() -> Result<()> {
    let [_, peer, model, batches] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: rust-peers rten|tract MODEL.onnx BATCHES.npy");
    };
    let file = NpyFile::new(BufReader::new(File::open(batches).with_context(|| format!("cannot open {batches}"))?))?;
    let sizes: Vec<_> = file.shape().iter().map(|&size| size as usize).collect();
    let (&count, shape) = sizes.split_first().context("the batches need an axis that counts them")?;
    let batches = match file.try_data::<f32>() {
        Ok(floats) => Batches::Floats(floats.collect::<io::Result<_>>()?),
        Err(file) => Batches::Tokens(file.into_vec()?),
    };
    let run = match peer.as_str() {
        "rten" => in_rten(model, shape, &batches)?,
        "tract" => in_tract(model, shape, &batches)?,
        _ => bail!("there is no peer called {peer}; choose rten or tract"),
    };

    let mut steps = (0..count).cycle().map(run);
    println!("{:?}", steps.by_ref().take(CHECKED_STEPS).collect::<Result<Vec<_>>>()?);
    for _ in io::stdin().lines() {
        // The first step refills the caches.
        steps.next().transpose()?;
        let (mut times, turn) = (Vec::new(), Instant::now());
        while times.is_empty() || turn.elapsed() < TURN {
            let start = Instant::now();
            steps.next().transpose()?;
            times.push(start.elapsed());
        }
        times.sort();
        println!("{}", 1e3 * times[times.len() / 2].as_secs_f64());
    }
    Ok(())
}

fn in_rten(path: &str, shape: &[usize], batches: &Batches) -> Result<Step> {
    let size = shape.iter().product();
    let inputs: Vec<_> = match batches {
        Batches::Floats(all) => {
            all.chunks(size).map(|batch| rten::Value::from_shape(shape, batch.to_vec())).collect::<Result<_, _>>()?
        }
        // Its integers have 32 bits.
        Batches::Tokens(all) => {
            let narrowed = all.chunks(size).map(|batch| batch.iter().map(|&token| token as i32).collect::<Vec<_>>());
            narrowed.map(|batch| rten::Value::from_shape(shape, batch)).collect::<Result<_, _>>()?
        }
    };
    let model = rten::ModelOptions::with_all_ops().prepack_weights(true).load_file(path)?;
    let pool = rten::ThreadPool::with_num_threads(thread::available_parallelism()?.get());
    let options = rten::RunOptions::default().with_thread_pool(Some(pool.into()));
    Ok(Box::new(move |number| {
        let output = model.run_one((&inputs[number]).into(), Some(options.clone()))?;
        Ok(output.into_shape_vec::<f32, 2>()?.1)
    }))
}

fn in_tract(path: &str, shape: &[usize], batches: &Batches) -> Result<Step> {
    let size = shape.iter().product();
    let inputs: Vec<_> = match batches {
        Batches::Floats(all) => {
            all.chunks(size).map(|batch| Tensor::from_shape(shape, batch)).collect::<Result<_>>()?
        }
        Batches::Tokens(all) => {
            all.chunks(size).map(|batch| Tensor::from_shape(shape, batch)).collect::<Result<_>>()?
        }
    };
    set_default_executor(Executor::multithread(thread::available_parallelism()?.get()));
    let model = tract_onnx::onnx().model_for_path(path)?.into_optimized()?.into_runnable()?;
    Ok(Box::new(move |number| {
        let outputs = model.run(tvec![inputs[number].clone().into()])?;
        Ok(outputs[0].to_plain_array_view::<f32>()?.iter().copied().collect())
    }))
}
