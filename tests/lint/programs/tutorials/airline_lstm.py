"""After the many tutorials that forecast airline passengers with an LSTM."""

import numpy as np
import pandas as pd
from keras.layers import LSTM, Dense
from keras.models import Sequential
from sklearn.metrics import mean_squared_error
from sklearn.preprocessing import MinMaxScaler


def windows(series, look_back):
    xs, ys = [], []
    for i in range(len(series) - look_back - 1):
        xs.append(series[i : i + look_back, 0])
        ys.append(series[i + look_back, 0])
    return np.array(xs), np.array(ys)


scaler = MinMaxScaler()
series = scaler.fit_transform(
    pd.read_csv("airline-passengers.csv", usecols=[1]).values.astype("float32")
)
cut = int(len(series) * 0.67)
x, y = windows(series[:cut], 3)
x = np.reshape(x, (x.shape[0], x.shape[1], 1))
model = Sequential()
model.add(LSTM(4, input_shape=(x.shape[1], 1)))
model.add(Dense(1))
model.compile(loss="mean_squared_error", optimizer="adam")
model.fit(x, y, epochs=100, batch_size=1, verbose=2)
guessed = scaler.inverse_transform(model.predict(x))
print("RMSE %.2f" % np.sqrt(mean_squared_error(scaler.inverse_transform([y])[0], guessed[:, 0])))  # noqa: UP031
