// dlib's krls behind a C interface. It adds 0.01 to its kernel, so it is a peer for speed only.
#include <dlib/svm/kernel.h>
#include <dlib/svm/krls.h>

#include <vector>

using Sample = dlib::matrix<double, 0, 1>;
using Kernel = dlib::radial_basis_kernel<Sample>;
using Models = std::vector<dlib::krls<Kernel>>;

extern "C" {

Models* create(long count, double width, double threshold) {
    return new Models(count, dlib::krls<Kernel>(Kernel(0.5 / (width * width)), threshold));
}

void destroy(Models* models) { delete models; }

// X is (models, rows, inputs) and y is (models, rows).
void train(Models* models, const double* X, const double* y, long rows, long inputs) {
    Sample x(inputs);
    for (auto& model : *models)
        for (long row = 0; row < rows; ++row, X += inputs) {
            x = dlib::mat(X, inputs);
            model.train(x, *y++);
        }
}

void predict(Models* models, const double* X, double* out, long rows, long inputs) {
    Sample x(inputs);
    for (long row = 0; row < rows; ++row, X += inputs) {
        x = dlib::mat(X, inputs);
        out[row] = models->front()(x);
    }
}

long dictionary_size(Models* models) { return models->front().dictionary_size(); }
}
