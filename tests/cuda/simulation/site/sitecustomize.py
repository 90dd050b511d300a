from tests.cuda.simulation import install

install()
