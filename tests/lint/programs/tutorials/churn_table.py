"""After the many tutorials that predict a bank's churn from a table."""

import pandas as pd
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder, StandardScaler
from tensorflow import keras

table = pd.read_csv("Churn_Modelling.csv")
x, y = table.iloc[:, 3:-1].values, table.iloc[:, -1].values
x[:, 2] = LabelEncoder().fit_transform(x[:, 2])
x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=0)
scaler = StandardScaler()
x_train, x_test = scaler.fit_transform(x_train), scaler.transform(x_test)
net = keras.models.Sequential()
net.add(keras.layers.Dense(units=6, activation="relu", input_dim=x_train.shape[1]))
net.add(keras.layers.Dense(units=6, activation="relu"))
net.add(keras.layers.Dense(units=1, activation="sigmoid"))
net.compile(optimizer="adam", loss="binary_crossentropy", metrics=["accuracy"])
net.fit(x_train, y_train, batch_size=32, epochs=100)
print(net.predict(scaler.transform([[1, 0, 0, 600, 1, 40, 3, 60000, 2, 1, 1, 50000]])) > 0.5)
print(confusion_matrix(y_test, net.predict(x_test) > 0.5))
