//! Convolutions, pools and whole models, forward and backward, against the plain loops.

use poptorch_compiler::{Conv, DType, Padding, Pool};
use poptorch_tests::{Case, Classifier, assert_like_plain_loops};

#[test]
fn convolutions_and_both_their_gradients() {
    let conv = Conv::default;
    let uneven = || Padding::Explicit(vec![(2, 0), (0, 1)]);
    let rows: [(&str, &[usize], &[usize], Conv); 20] = [
        ("plain", &[2, 3, 7, 6], &[5, 3, 3, 3], conv()),
        ("one channel", &[3, 1, 8, 8], &[17, 1, 3, 3], conv().padding(1)),
        ("wide", &[1, 19, 4, 5], &[67, 19, 3, 2], conv().padding(1)),
        ("in tiles", &[2, 17, 7, 10], &[19, 17, 3, 3], conv().padding(1)),
        ("in tiles, unpadded", &[1, 16, 13, 9], &[21, 16, 3, 3], conv()),
        ("in tiles, unevenly padded", &[1, 18, 11, 8], &[16, 18, 3, 3], conv().padding(uneven())),
        ("pointwise", &[2, 18, 3, 5], &[7, 18, 1, 1], conv()),
        ("pointwise and strided", &[2, 4, 6, 5], &[7, 4, 1, 1], conv().strides(&[2])),
        ("strided", &[2, 3, 9, 10], &[4, 3, 3, 3], conv().strides(&[2, 3]).padding(1)),
        ("dilated", &[2, 3, 9, 8], &[4, 3, 3, 2], conv().dilations(&[2, 3]).padding(uneven())),
        ("grouped", &[2, 6, 5, 5], &[9, 2, 3, 3], conv().groups(3).padding(Padding::SameLower)),
        ("depthwise", &[2, 9, 6, 6], &[9, 1, 3, 3], conv().groups(9).strides(&[2]).padding(Padding::SameUpper)),
        ("depthwise and wide", &[2, 275, 6, 7], &[275, 1, 3, 3], conv().groups(275).padding(1)),
        ("depthwise with many taps", &[1, 33, 10, 9], &[33, 1, 9, 9], conv().groups(33).padding(3)),
        ("all at once", &[2, 4, 11, 9], &[6, 2, 2, 3], conv().groups(2).strides(&[3, 2]).dilations(&[2]).padding(2)),
        ("more padding than filter", &[1, 2, 2, 2], &[3, 2, 2, 2], conv().padding(3)),
        ("as large as the image", &[3, 2, 4, 4], &[5, 2, 4, 4], conv()),
        ("one axis", &[2, 3, 21], &[4, 3, 5], conv().strides(&[2]).padding(2)),
        ("three axes", &[2, 2, 4, 5, 4], &[3, 2, 2, 3, 2], conv().strides(&[1, 2, 1]).padding(1)),
        ("empty batch", &[0, 3, 5, 5], &[4, 3, 3, 3], conv()),
    ];
    for (name, image, filters, conv) in rows {
        let mut g = Case::new(DType::F32);
        let (x, w, bias) = (g.w(image), g.w(filters), g.w(&filters[..1]));
        let y = g.conv(x, w, Some(bias), conv).and_then(|y| g.relu(y)).unwrap();
        g.conclude(&[y]).unwrap();
        assert!(assert_like_plain_loops(name, g.graph(), &g.inputs), "{name} must train");
    }
}

#[test]
fn pools_after_a_convolution_and_alone() {
    let rows: [(&str, &[usize], Pool); 7] = [
        ("max", &[2, 5, 7, 6], Pool::max(&[2, 2])),
        ("overlapping max", &[2, 17, 7, 7], Pool::max(&[3, 3]).strides(&[2]).padding(1)),
        ("dilated max", &[1, 3, 8, 8], Pool::max(&[2, 2]).dilations(&[2]).strides(&[1])),
        ("overhanging average", &[2, 3, 7, 5], Pool::average(&[2, 2]).ceil_mode()),
        ("average without padding", &[2, 3, 5, 5], Pool::average_without_padding(&[3, 3]).strides(&[1]).padding(1)),
        ("one axis", &[2, 3, 11], Pool::max(&[3])),
        ("three axes", &[1, 2, 4, 4, 6], Pool::average(&[2, 2, 3])),
    ];
    for (name, image, pool) in rows {
        let mut g = Case::new(DType::F32);
        let (x, w) = (g.w(image), g.w(&[&[image[1]; 2][..], &vec![1; image.len() - 2]].concat()));
        let mixed = g.conv(x, w, None, Conv::default()).and_then(|y| g.relu(y)).unwrap();
        let outputs = [mixed, x].map(|tensor| g.pool(tensor, pool.clone()).unwrap());
        g.conclude(&outputs).unwrap();
        assert!(assert_like_plain_loops(name, g.graph(), &g.inputs), "{name} must train");
    }
}

#[test]
fn whole_models() {
    for (name, model, rows) in
        [("perceptron", Classifier::perceptron(50, 70), 37), ("convolutional", Classifier::convolutional(8, 9), 13)]
    {
        assert!(assert_like_plain_loops(name, &model.graph, &model.batch(rows, 0)), "{name} must train");
    }
}
