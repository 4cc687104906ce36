//! Whole networks against the throughput that PopRT publishes for a C600. No constant was fitted to these.

use std::fmt::Write;

use poptorch_compiler::DType::{self, F16, F32};
use poptorch_compiler::{Builder, Conv, PartialsType, Pool, ReducedAxes, SyntheticData, Tensor, TensorId};
use poptorch_model::Profile;
use poptorch_tests::Built;

use crate::calibration::{assert_documented, error, on, profile};

#[test]
fn whole_networks_fit_and_run_near_their_measured_rates() {
    let mut table = String::from("| Network | Batch | Measured | Modelled | Error | Fullest tile, kB |\n");
    table += "|---|---|---|---|---|---|\n";
    let resnet: Case = ("ResNet-50, f16", F16, Net::resnet, 32);
    let fed: Case = ("ResNet-50, f16, 64 IO tiles", F16, Net::resnet, 64);
    let bert: Case = ("BERT-base, f32", F32, Net::bert, 32);
    for ((name, dtype, network, io_tiles), batch, measured) in [
        (resnet, 1, 3653.0),
        (resnet, 4, 7438.0),
        (resnet, 16, 11_825.0),
        (resnet, 64, 16_084.0),
        (resnet, 90, 17_105.0),
        (fed, 32, 13_542.0),
        (bert, 1, 432.0),
        (bert, 2, 525.0),
    ] {
        let profile = on_c600(dtype, network, batch, io_tiles);
        let (modelled, fullest) = (batch as f64 / profile.seconds(), profile.max_tile_bytes() / 1000);
        let error = error(modelled, measured);
        assert!(error.abs() <= 35.0 && profile.fits(), "{name} at batch {batch}:\n{profile}");
        writeln!(table, "| {name} | {batch} | {measured} | {modelled:.0} | {error:+.0}% | {fullest} |").unwrap();
    }
    for ((name, dtype, network, io_tiles), batch) in [(resnet, 96), (bert, 4)] {
        let profile = on_c600(dtype, network, batch, io_tiles);
        let (verdict, fullest) =
            (if profile.fits() { "fits" } else { "does not fit" }, profile.max_tile_bytes() / 1000);
        writeln!(table, "| {name} | {batch} | does not fit | {verdict} | | {fullest} |").unwrap();
    }
    assert_documented("models", &table);
}

type Network = fn(&mut Net, usize) -> Built;
/// With the tiles that the measured run keeps for input and output.
type Case = (&'static str, DType, Network, usize);

fn on_c600(dtype: DType, network: Network, batch: usize, io_tiles: usize) -> Profile {
    let mut net = Net { g: Builder::new(), dtype };
    network(&mut net, batch).and_then(|y| net.g.output("y", y)).unwrap();
    let options = on("ipu21").with_tiles_per_ipu(1472 - io_tiles).with_synthetic_data(SyntheticData::Zeros);
    profile(net.g, options.with_matmul_partials(PartialsType::Half).with_convolution_partials(PartialsType::Half))
}

struct Net {
    g: Builder,
    dtype: DType,
}

impl Net {
    /// With its batch norms folded into the convolutions.
    fn resnet(&mut self, batch: usize) -> Built {
        let x = self.weight(&[batch, 3, 224, 224])?;
        let x = self.conv(x, 64, 7, 2).and_then(|x| self.g.relu(x))?;
        let mut x = self.g.pool(x, Pool::max(&[3, 3]).strides(&[2]).padding(1))?;
        for (width, blocks, stride) in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)] {
            for block in 0..blocks {
                let y = self.conv(x, width, 1, 1).and_then(|y| self.g.relu(y))?;
                let y = self.conv(y, width, 3, if block == 0 { stride } else { 1 }).and_then(|y| self.g.relu(y))?;
                let shortcut = if block == 0 { self.conv(x, 4 * width, 1, stride)? } else { x };
                let y = self.conv(y, 4 * width, 1, 1)?;
                x = self.g.add(y, shortcut).and_then(|y| self.g.relu(y))?;
            }
        }
        let x = self.g.pool(x, Pool::average(&[7, 7])).and_then(|x| self.g.reshape(x, [batch as i64, 2048]))?;
        self.linear(x, 1000)
    }

    /// On sequences of 256 tokens, with the head for SQuAD.
    fn bert(&mut self, batch: usize) -> Built {
        let (tokens, table) = (self.g.input("tokens", DType::I32, [batch * 256])?, self.weight(&[30_522, 768])?);
        let mut x = self.g.gather(table, tokens, 0).and_then(|x| self.norm(x))?;
        for _ in 0..12 {
            let mut heads = |order: [i64; 4]| {
                let y = self.linear(x, 768).and_then(|y| self.g.reshape(y, [batch as i64, 256, 12, 64]))?;
                self.g.transpose(y, &order)
            };
            let (queries, keys, values) = (heads([0, 2, 1, 3])?, heads([0, 2, 3, 1])?, heads([0, 2, 1, 3])?);
            let scores = self.g.matmul(queries, keys).and_then(|y| self.scaled(y, 0.125))?;
            let y = self.g.softmax(scores, -1).and_then(|y| self.g.matmul(y, values))?;
            let y = self.g.transpose(y, &[0, 2, 1, 3]).and_then(|y| self.g.reshape(y, [-1, 768]))?;
            x = self.linear(y, 768).and_then(|y| self.g.add(x, y)).and_then(|y| self.norm(y))?;
            let y = self.linear(x, 3072).and_then(|y| self.g.gelu(y))?;
            x = self.linear(y, 768).and_then(|y| self.g.add(x, y)).and_then(|y| self.norm(y))?;
        }
        self.linear(x, 2)
    }

    fn conv(&mut self, x: TensorId, filters: usize, size: usize, stride: usize) -> Built {
        let (weight, bias) = (self.weight(&[filters, self.width(x), size, size])?, self.weight(&[filters])?);
        self.g.conv(x, weight, Some(bias), Conv::default().strides(&[stride]).padding(size / 2))
    }

    fn linear(&mut self, x: TensorId, width: usize) -> Built {
        let (weight, bias) = (self.weight(&[self.width(x), width])?, self.weight(&[width])?);
        self.g.matmul(x, weight).and_then(|y| self.g.add(y, bias))
    }

    fn norm(&mut self, x: TensorId) -> Built {
        let centred = self.mean(x).and_then(|mean| self.g.sub(x, mean))?;
        let deviation = self.g.mul(centred, centred).and_then(|y| self.mean(y)).and_then(|y| self.g.sqrt(y))?;
        let (scale, bias) = (self.weight(&[768])?, self.weight(&[768])?);
        self.g.div(centred, deviation).and_then(|y| self.g.mul(y, scale)).and_then(|y| self.g.add(y, bias))
    }

    fn mean(&mut self, x: TensorId) -> Built {
        self.g.reduce_sum(x, [1], ReducedAxes::Keep).and_then(|sum| self.scaled(sum, 1.0 / 768.0))
    }

    fn scaled(&mut self, x: TensorId, factor: f64) -> Built {
        let factor = self.g.constant(Tensor::scalar(self.dtype, factor));
        self.g.mul(x, factor)
    }

    /// With synthetic data an input stays on the tiles as a weight does, and needs no values.
    fn weight(&mut self, shape: &[usize]) -> Built {
        let name = format!("w{}", self.g.graph().tensor_count());
        self.g.input(&name, self.dtype, shape.iter().copied())
    }

    fn width(&self, x: TensorId) -> usize {
        self.g.graph().ty(x).unwrap().shape[1]
    }
}
